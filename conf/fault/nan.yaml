# @package _global_
fault:
  _target_: suite.tools.faults.update.NotANumber
  enabled: true
  step: 2
  rank: 1
  infinite: false
  selftest:
    title: NaN on one rank at one step
