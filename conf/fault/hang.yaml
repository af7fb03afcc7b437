# @package _global_
fault:
  _target_: suite.tools.faults.process.FewerBatches
  enabled: true
  step: 2
  rank: 1
  selftest:
    title: ranks have unequal batch counts, and hang

timeout: 10
