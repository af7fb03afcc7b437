# @package _global_
defaults:
  - override /model: tiny_moe
  - override /strategy: expert_parallel

fault:
  _target_: suite.tools.faults.parallel.ExpertsTooLarge
  enabled: true
  step: 1
  selftest:
    title: experts' gradients too large by the expert-parallel degree
