# @package _global_
fault:
  _target_: suite.tools.faults.update.WrongLayer
  enabled: true
  step: 0
  bend: 0.01
  selftest:
    title: layers compute something else on the ranks
