# @package _global_
defaults:
  - override /model: tiny_gpt
  - override /strategy: tensor_parallel

fault:
  _target_: suite.tools.faults.parallel.DriftingReplicas
  enabled: true
  step: 1
  selftest:
    title: replicated weights drift apart under tensor parallelism
