# @package _global_
# Not a training fault: a rank floods its log.
fault:
  _target_: suite.tools.faults.process.Chatters
  enabled: true
  step: 1
  rank: 1
  mebibytes: 1024
