# @package _global_
fault:
  _target_: suite.tools.faults.exchange.Bypassed
  enabled: true
  step: 1
  selftest:
    title: forward bypasses the wrapper
