# A transformer under the strategies that large models train with.
cases:
  - model=tiny_gpt strategy=data_parallel,sharding,tensor_parallel,pipeline
  - model=tiny_gpt strategy=pipeline world_size=4
  - model=tiny_gpt strategy=hybrid strategy.dp=2 strategy.mp=2 world_size=4
  - model=tiny_gpt strategy=hybrid strategy.dp=2 strategy.pp=2 world_size=4
  - model=tiny_gpt strategy=hybrid strategy.mp=2 strategy.pp=2 world_size=4
  - model=tiny_gpt strategy=hybrid strategy.dp=2 strategy.mp=2 strategy.pp=2 world_size=8
  - model=tiny_gpt strategy=hybrid strategy.sharding=2 strategy.mp=2 world_size=4
  - model=tiny_gpt model.layers=4 strategy=pipeline strategy.chunks=2 world_size=3 batch_size=6
  - model=tiny_gpt strategy=sequence_parallel
  - model=tiny_moe strategy=expert_parallel
  - model=tiny_moe strategy=expert_parallel strategy.dp=2 world_size=4
  - model=tiny_gpt strategy=semi_auto strategy.to_static=false,true
  - model=tiny_gpt strategy=tensor_parallel verify.resume_world_size=4
