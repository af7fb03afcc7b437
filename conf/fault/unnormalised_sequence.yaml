# @package _global_
defaults:
  - override /model: tiny_gpt
  - override /strategy: sequence_parallel

fault:
  _target_: suite.tools.faults.parallel.UnnormalisedSequence
  enabled: true
  step: 1
  selftest:
    title: loss not normalised over the sequence-parallel ranks
