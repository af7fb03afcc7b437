# @package _global_
fault:
  _target_: suite.tools.faults.process.Slow
  enabled: true
  step: 0
  share: 0.1
  selftest:
    title: every step 10% slower
    check: step_time
