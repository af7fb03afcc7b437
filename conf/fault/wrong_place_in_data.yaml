# @package _global_
defaults:
  - override /model: pipeline_mlp
  - override /strategy: data_parallel

fault:
  _target_: suite.tools.faults.resume.WrongPlaceInData
  enabled: true
  step: ${suite.half:${steps}}
  selftest:
    title: a resumed rank reads from another's place in the data

verify:
  resume_world_size: 4
