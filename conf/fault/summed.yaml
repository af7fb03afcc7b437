# @package _global_
fault:
  _target_: suite.tools.faults.exchange.Summed
  enabled: true
  step: 0
  selftest:
    title: gradients summed, not averaged
