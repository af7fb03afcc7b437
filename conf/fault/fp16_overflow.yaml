# @package _global_
fault:
  _target_: suite.tools.faults.exchange.HalfSumOverflows
  enabled: true
  step: 0
  selftest:
    title: float16 sum overflows before the division

loss_factor: 1.0e+5
