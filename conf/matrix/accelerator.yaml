# What only an accelerator can run. With no GPU, add device=virtual.
cases:
  - model=tiny_gpt strategy=sharding strategy.stage=2,3 precision=fp32,fp16,bf16
  - model=tiny_gpt strategy=tensor_parallel,pipeline precision=fp32,fp16,bf16
  - model=tiny_gpt strategy=hybrid strategy.mp=2 strategy.pp=2 world_size=4 precision=fp32,fp16,bf16
  - model=tiny_gpt strategy=sharding strategy.stage=3 precision=fp16 amp_level=O2
  - model=tiny_gpt strategy=hybrid strategy.dp=2 strategy.mp=2 world_size=4 precision=bf16 amp_level=O2
