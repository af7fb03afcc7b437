# @package _global_
fault:
  _target_: suite.tools.faults.process.Pauses
  enabled: true
  step: 0
  rank: 1
  seconds: 0.1
  selftest:
    title: one rank pauses, and the rest wait
    check: straggler
