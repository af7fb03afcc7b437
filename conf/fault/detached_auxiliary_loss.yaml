# @package _global_
defaults:
  - override /model: tiny_moe
  - override /strategy: expert_parallel

fault:
  _target_: suite.tools.faults.parallel.WrongAuxiliaryLoss
  enabled: true
  step: 1
  detached: true
  selftest:
    title: auxiliary loss never reaches the router
