# @package _global_
fault:
  _target_: suite.tools.faults.process.Ends
  enabled: true
  step: 2
  rank: 1
  how: raise # or kill, or segfault
  selftest:
    title: a rank crashes
