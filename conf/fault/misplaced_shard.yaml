# @package _global_
defaults:
  - override /model: tiny_gpt
  - override /strategy: tensor_parallel

fault:
  _target_: suite.tools.faults.resume.MisplacedShard
  enabled: true
  step: ${suite.half:${steps}}
  selftest:
    title: checkpoint loads wrongly on another number of ranks

verify:
  resume_world_size: 4
