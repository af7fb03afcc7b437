# @package _global_
defaults:
  - override /model: tiny_gpt
  - override /strategy: sharding

fault:
  _target_: suite.tools.faults.parallel.WrongOwner
  enabled: true
  step: 0
  selftest:
    title: a shard updated by the wrong rank
