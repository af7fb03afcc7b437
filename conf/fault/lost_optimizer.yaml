# @package _global_
fault:
  _target_: suite.tools.faults.resume.LostOnResume
  enabled: true
  step: ${suite.half:${steps}}
  selftest:
    title: optimizer state lost on resume

verify:
  resume: true
