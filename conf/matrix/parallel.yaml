# A transformer under the strategies that large models train with.
cases:
  - model=tiny_gpt strategy=data_parallel,sharding,tensor_parallel,pipeline
  - model=tiny_gpt strategy=pipeline world_size=4
  - model=tiny_gpt strategy=hybrid strategy.dp=2 strategy.mp=2 world_size=4
  - model=tiny_gpt strategy=hybrid strategy.dp=2 strategy.pp=2 world_size=4
  - model=tiny_gpt strategy=hybrid strategy.mp=2 strategy.pp=2 world_size=4
  - model=tiny_gpt strategy=hybrid strategy.dp=2 strategy.mp=2 strategy.pp=2 world_size=8
