# @package _global_
fault:
  _target_: suite.tools.faults.resume.LostOnResume
  enabled: true
  step: ${suite.half:${steps}}
  scheduler: true
  selftest:
    title: scheduler state lost on resume

verify:
  resume: true
optimizer:
  decay: 0.99
