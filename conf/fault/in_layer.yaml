# @package _global_
defaults:
  - override /model: tiny_gpt

fault:
  _target_: suite.tools.faults.layer.InLayer
  enabled: true
  step: 0
  layer: blocks.1.norm2
  kind: output
  size: 0.01
  everywhere: true # false plants it on one rank
  selftest:
    layers: # each is run for two steps, and the report must name its fault.layer
      - strategy=single fault.layer=blocks.0.up fault.kind=output
      - strategy=sequence_parallel model.dropout=0 fault.layer=blocks.0.norm1 fault.kind=weight_gradient
      - strategy=data_parallel fault.layer=blocks.1.down fault.kind=output fault.everywhere=false fault.step=1
      - strategy=data_parallel fault.layer=blocks.0.attention.key fault.kind=input_gradient fault.size=0.1
      - strategy=expert_parallel model=tiny_moe fault.layer=blocks.1.norm1 fault.kind=not_a_number fault.everywhere=false
      - strategy=data_parallel recompute=true accumulate=2 fault.layer=blocks.0.norm2 fault.kind=input_gradient
      - strategy=sync_batch_norm model=conv_bn fault.layer=norm1 fault.kind=momentum
      - strategy=sync_batch_norm model=conv_bn fault.layer=conv2 fault.kind=weight_gradient
      - strategy=sharding fault.layer=blocks.1 fault.kind=gelu
      - strategy=expert_parallel model=tiny_moe fault.layer=blocks.0.router fault.kind=input_gradient
      - strategy=sharding fault.layer=embed.tokens fault.kind=weight_gradient fault.step=1
      - strategy=tensor_parallel fault.layer=blocks.1.attention.out fault.kind=unreduced_output
      - strategy=tensor_parallel fault.layer=blocks.0.attention.value fault.kind=unreduced_gradient
      - strategy=sequence_parallel model.dropout=0 fault.layer=blocks.1.up fault.kind=output fault.everywhere=false
      - strategy=tensor_parallel fault.layer=blocks.0.attention fault.kind=softmax fault.size=0.1
      - strategy=pipeline fault.layer=blocks.1.norm2 fault.kind=epsilon fault.size=99
      - strategy=pipeline fault.layer=blocks.0.down fault.kind=detached fault.step=1
      - strategy=pipeline fault.layer=norm fault.kind=input_gradient
      - strategy=hybrid world_size=4 strategy.mp=2 strategy.pp=2 fault.layer=blocks.1.norm1 fault.kind=epsilon fault.size=9
      - strategy=hybrid world_size=4 strategy.mp=2 strategy.pp=2 fault.layer=blocks.0.up fault.kind=weight_gradient
