# @package _global_
defaults:
  - override /model: conv_bn
  - override /strategy: sync_batch_norm

fault:
  _target_: suite.tools.faults.exchange.LocalBatchNorm
  enabled: true
  step: 0
  selftest:
    title: batch-norm statistics local
