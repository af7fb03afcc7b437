# @package _global_
defaults:
  - override /model: tiny_moe
  - override /strategy: expert_parallel

fault:
  _target_: suite.tools.faults.parallel.WrongAuxiliaryLoss
  enabled: true
  step: 1
  selftest:
    title: auxiliary loss scaled by the layout
