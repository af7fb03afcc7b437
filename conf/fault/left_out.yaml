# @package _global_
fault:
  _target_: suite.tools.faults.exchange.LeftOut
  enabled: true
  step: 0
  tensor: "" # the last weight if empty
  selftest:
    title: one parameter left out of the reduction
