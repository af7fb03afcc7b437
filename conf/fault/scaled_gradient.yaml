# @package _global_
fault:
  _target_: suite.tools.faults.exchange.ScaledGradient
  enabled: true
  step: 1
  factor: 1.0001
  tensor: "" # the last weight if empty
  selftest:
    title: one gradient 0.01% too large
