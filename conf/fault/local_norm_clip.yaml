# @package _global_
defaults:
  - override /model: tiny_gpt
  - override /strategy: sharding

fault:
  _target_: suite.tools.faults.parallel.LocalNormClip
  enabled: true
  step: 0
  selftest:
    title: clipping by the local norm
