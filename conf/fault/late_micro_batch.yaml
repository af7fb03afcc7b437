# @package _global_
fault:
  _target_: suite.tools.faults.exchange.LateMicroBatch
  enabled: true
  step: 0
  selftest:
    title: last micro-batch added after the reduction

accumulate: 2
