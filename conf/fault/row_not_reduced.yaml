# @package _global_
defaults:
  - override /model: tiny_gpt
  - override /strategy: tensor_parallel

fault:
  _target_: suite.tools.faults.parallel.RowNotReduced
  enabled: true
  step: 1
  selftest:
    title: a row-parallel output not reduced
