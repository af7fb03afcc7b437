# @package _global_
fault:
  _target_: suite.tools.faults.exchange.NoBroadcast
  enabled: true
  step: 0
  selftest:
    title: initial weights not broadcast
