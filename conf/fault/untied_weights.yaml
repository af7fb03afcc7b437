# @package _global_
defaults:
  - override /model: tiny_gpt
  - override /strategy: pipeline

fault:
  _target_: suite.tools.faults.parallel.UntiedWeights
  enabled: true
  step: 1
  selftest:
    title: tied weights drift apart
