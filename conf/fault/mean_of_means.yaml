# @package _global_
defaults:
  - override /model: tiny_gpt

fault:
  _target_: suite.tools.faults.exchange.MeanOfMeans
  enabled: true
  step: 0
  selftest:
    title: mean of means over unequal token counts
