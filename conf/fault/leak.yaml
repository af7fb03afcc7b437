# @package _global_
fault:
  _target_: suite.faults.process.Leaks
  enabled: true
  step: 0
  selftest:
    title: a reference kept every step leaks memory
    check: memory
