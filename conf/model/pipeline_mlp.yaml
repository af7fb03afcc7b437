# @package _global_
model:
  _target_: suite.models.pipeline_mlp.PipelineMlp
  width: 64 # 1024 in the original
  dropout: 0.1
  plan:
    stages: [norm, up, gelu, down, dropout, head]
    meshes: [norm, down]
    column: [up]
    row: [down]

optimizer:
  lr: 1.0e-5
