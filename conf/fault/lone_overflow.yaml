# @package _global_
fault:
  _target_: suite.tools.faults.update.LoneOverflow
  enabled: true
  step: 2
  rank: 1
  selftest:
    title: one rank skips its update after an overflow
    check: finite

precision: fp16
