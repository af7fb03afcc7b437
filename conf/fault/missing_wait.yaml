# @package _global_
fault:
  _target_: suite.tools.faults.exchange.MissingWait
  enabled: true
  step: 1
  selftest:
    title: an asynchronous all_reduce is not waited for
    check: completion
