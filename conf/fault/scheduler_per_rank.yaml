# @package _global_
fault:
  _target_: suite.tools.faults.update.SchedulerPerRank
  enabled: true
  step: 1
  selftest:
    title: scheduler stepped once per rank

optimizer:
  decay: 0.99
