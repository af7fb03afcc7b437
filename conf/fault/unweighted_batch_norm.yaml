# @package _global_
defaults:
  - override /model: conv_bn
  - override /strategy: sync_batch_norm

fault:
  _target_: suite.tools.faults.exchange.UnweightedBatchNorm
  enabled: true
  step: 0
  selftest:
    title: batch-norm statistics not weighted by shard size

batch_size: 5
