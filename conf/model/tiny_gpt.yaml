# @package _global_
defaults:
  - override /optimizer: adamw

model:
  _target_: suite.models.tiny_gpt.TinyGpt
  width: 32
  heads: 4
  layers: 2
  context: 16
  dropout: 0.1
  plan:
    stages: [embed, blocks.*, norm, head]
    column: [blocks.*.attention.query, blocks.*.attention.key, blocks.*.attention.value, blocks.*.up]
    row: [blocks.*.attention.out, blocks.*.down]
    vocabulary: [embed.tokens]
    divisible:
      heads: ${model.heads}

optimizer:
  weight_decay: 0.1
  clip: 0.25
  warmup: 4
