# @package _global_
fault:
  _target_: suite.tools.faults.exchange.SameSamples
  enabled: true
  step: 0
  selftest:
    title: every rank reads the same samples
