# @package _global_
fault:
  _target_: suite.tools.faults.update.FlippedBit
  enabled: true
  step: 2
  rank: 1
  tensor: "" # the last weight if empty
  selftest:
    title: one bit flipped in one replica's weight
