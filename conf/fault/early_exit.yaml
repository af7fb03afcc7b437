# @package _global_
fault:
  _target_: suite.tools.faults.process.Ends
  enabled: true
  step: 2
  rank: 1
  how: exit
  selftest:
    title: a rank leaves early with status 0
