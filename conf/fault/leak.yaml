# @package _global_
fault:
  _target_: suite.tools.faults.process.Leaks
  enabled: true
  step: 0
  selftest:
    title: a reference kept every step leaks memory
    check: memory
