# @package _global_
defaults:
  - override /model: tiny_gpt
  - override /strategy: pipeline

fault:
  _target_: suite.tools.faults.parallel.DroppedMicroBatch
  enabled: true
  step: 1
  selftest:
    title: a micro-batch dropped
