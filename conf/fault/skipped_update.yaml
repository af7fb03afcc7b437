# @package _global_
fault:
  _target_: suite.tools.faults.update.SkippedUpdate
  enabled: true
  step: 2
  rank: 1
  selftest:
    title: one rank skips an update
