# @package _global_
fault:
  _target_: suite.tools.faults.process.Slow
  enabled: true
  step: 0
  share: 0.1
  every: 10
  selftest:
    title: every tenth step twice as slow
    check: step_time
