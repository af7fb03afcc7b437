# @package _global_
defaults:
  - override /optimizer: adamw

model:
  _target_: suite.models.tiny_moe.TinyMoe
  width: 32
  heads: 4
  layers: 2
  context: 16
  dropout: 0.1
  experts: 4
  top_k: 2
  balance: 0.01 # the weight of the auxiliary loss
  plan:
    experts: [blocks.*.experts]

optimizer:
  weight_decay: 0.1
  clip: 0.25
  warmup: 4
