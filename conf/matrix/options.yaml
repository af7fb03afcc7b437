# Fleet's switches, paired with each other and with accumulation, clipping, weight decay, tied weights and precision.
# Written by benchmarks/options_matrix.py. Combinations that docs/known-faults.md lists are left out.
cases:
  - >-
    model=tiny_gpt device=virtual batch_size=12 steps=3 timing.enabled=false
    strategy=hybrid world_size=4 strategy.mp=2 strategy.pp=2
    accumulate=1 optimizer.clip=null optimizer.weight_decay=0.1 +model.tied=true precision=fp32
    strategy.main_grad=true
    strategy.fleet.delay_scale_loss=true
    strategy.fleet.pp_configs.release_gradients=true
    strategy.fleet.use_batch_p2p_comm=false
    strategy.fleet.mp_async_allreduce=true
    strategy.fleet.mp_skip_c_identity=true
  - >-
    model=tiny_gpt device=virtual batch_size=12 steps=3 timing.enabled=false
    strategy=hybrid world_size=4 strategy.sharding=2 strategy.mp=2
    accumulate=2 optimizer.clip=0.25 optimizer.weight_decay=0.1 +model.tied=false precision=bf16 amp_level=O2
    strategy.main_grad=true
    strategy.fleet.split_param=true
    strategy.fleet.comm_overlap=true
    strategy.fleet.sharding_configs.release_gradients=true
    strategy.fleet.mp_async_allreduce=true
    strategy.fleet.mp_skip_c_identity=true
  - >-
    model=tiny_gpt device=virtual batch_size=12 steps=3 timing.enabled=false
    strategy=pipeline world_size=3 strategy.chunks=2 model.layers=4
    accumulate=2 optimizer.clip=0.25 optimizer.weight_decay=0 +model.tied=true precision=fp16
    strategy.main_grad=true
    strategy.fleet.delay_scale_loss=true
    strategy.fleet.pp_configs.release_gradients=true
    strategy.fleet.use_batch_p2p_comm=false
    strategy.fleet.overlap_p2p_comm=true
    strategy.fleet.best_unbalanced_scheduler=true
  - >-
    model=tiny_gpt device=virtual batch_size=12 steps=3 timing.enabled=false
    strategy=sequence_parallel world_size=4 strategy.sharding=2
    accumulate=1 optimizer.clip=0.25 optimizer.weight_decay=0 +model.tied=true precision=fp32
    strategy.main_grad=true
    strategy.fleet.split_param=true
    strategy.fleet.comm_overlap=true
    strategy.fleet.sharding_configs.release_gradients=true
    strategy.fleet.sp_async_reduce_scatter=true
  - >-
    model=tiny_gpt device=virtual batch_size=12 steps=3 timing.enabled=false
    strategy=hybrid world_size=4 strategy.sharding=2 strategy.mp=2
    accumulate=2 optimizer.clip=null optimizer.weight_decay=0 +model.tied=true precision=fp16
    strategy.main_grad=true
    strategy.fleet.tensor_fusion=true
    strategy.fleet.comm_overlap=true
    strategy.fleet.mp_async_allreduce=true
    strategy.fleet.mp_skip_c_identity=true
  - >-
    model=tiny_gpt device=virtual batch_size=12 steps=3 timing.enabled=false
    strategy=pipeline world_size=3 strategy.chunks=2 model.layers=4
    accumulate=1 optimizer.clip=null optimizer.weight_decay=0.1 +model.tied=false precision=bf16 amp_level=O2
    strategy.main_grad=true
    strategy.fleet.delay_scale_loss=true
    strategy.fleet.pp_configs.release_gradients=true
    strategy.fleet.use_batch_p2p_comm=false
    strategy.fleet.overlap_p2p_comm=true
    strategy.fleet.best_unbalanced_scheduler=true
  - >-
    model=tiny_gpt device=virtual batch_size=12 steps=3 timing.enabled=false
    strategy=hybrid world_size=4 strategy.sharding=2 strategy.pp=2 strategy.micro_batches=3
    accumulate=2 optimizer.clip=null optimizer.weight_decay=0 +model.tied=false precision=fp16
    strategy.main_grad=true
    strategy.fleet.split_param=true
    strategy.fleet.sharding_comm_overlap=true
    strategy.fleet.use_batch_p2p_comm=false
  - >-
    model=tiny_gpt device=virtual batch_size=12 steps=3 timing.enabled=false
    strategy=sequence_parallel world_size=4 strategy.sharding=2
    accumulate=1 optimizer.clip=0.25 optimizer.weight_decay=0.1 +model.tied=false precision=bf16 amp_level=O2
    strategy.fleet.tensor_fusion=true
    strategy.fleet.comm_overlap=true
    strategy.fleet.sp_async_reduce_scatter=true
  - >-
    model=tiny_gpt device=virtual batch_size=12 steps=3 timing.enabled=false
    strategy=hybrid world_size=4 strategy.dp=2 strategy.pp=2 strategy.micro_batches=3
    accumulate=1 optimizer.clip=0.25 optimizer.weight_decay=0 +model.tied=true precision=fp32
    strategy.main_grad=true
    strategy.fleet.dp_comm_overlap=true
    strategy.fleet.pp_configs.release_gradients=true
    strategy.fleet.use_batch_p2p_comm=false
  - >-
    model=tiny_gpt device=virtual batch_size=12 steps=3 timing.enabled=false
    strategy=sharding strategy.stage=3
    accumulate=1 optimizer.clip=null optimizer.weight_decay=0 +model.tied=true precision=fp32
    strategy.offload=true
  - >-
    model=tiny_gpt device=virtual batch_size=12 steps=3 timing.enabled=false
    strategy=sequence_parallel world_size=4 strategy.pp=2
    accumulate=2 optimizer.clip=null optimizer.weight_decay=0.1 +model.tied=false precision=fp16
    strategy.main_grad=true
    strategy.fleet.delay_scale_loss=true
    strategy.fleet.pp_configs.release_gradients=true
    strategy.fleet.use_batch_p2p_comm=false
    strategy.fleet.sp_async_reduce_scatter=true
  - >-
    model=tiny_gpt device=virtual batch_size=12 steps=3 timing.enabled=false
    strategy=sharding strategy.stage=3
    accumulate=2 optimizer.clip=0.25 optimizer.weight_decay=0.1 +model.tied=false precision=bf16 amp_level=O2
    strategy.offload=true
  - >-
    model=tiny_gpt device=virtual batch_size=12 steps=3 timing.enabled=false
    strategy=hybrid world_size=4 strategy.sharding=2 strategy.pp=2 strategy.micro_batches=3
    accumulate=1 optimizer.clip=0.25 optimizer.weight_decay=0 +model.tied=true precision=fp32
    strategy.main_grad=true
    strategy.fleet.sharding_comm_overlap=true
    strategy.fleet.pp_configs.release_gradients=true
    strategy.fleet.use_batch_p2p_comm=false
  - >-
    model=tiny_gpt device=virtual batch_size=12 steps=3 timing.enabled=false
    strategy=hybrid world_size=4 strategy.dp=2 strategy.pp=2 strategy.micro_batches=3
    accumulate=2 optimizer.clip=null optimizer.weight_decay=0.1 +model.tied=false precision=bf16 amp_level=O2
    strategy.main_grad=true
    strategy.fleet.dp_comm_overlap=true
    strategy.fleet.use_batch_p2p_comm=false
  - >-
    model=tiny_gpt device=virtual batch_size=12 steps=3 timing.enabled=false
    strategy=pipeline world_size=3 strategy.chunks=2 model.layers=4
    accumulate=1 optimizer.clip=null optimizer.weight_decay=0.1 +model.tied=false precision=fp32
    strategy.main_grad=true
    strategy.fleet.pp_configs.release_gradients=true
    strategy.fleet.use_batch_p2p_comm=false
    strategy.fleet.overlap_p2p_comm=true
    strategy.fleet.best_unbalanced_scheduler=true
  - >-
    model=tiny_gpt device=virtual batch_size=12 steps=3 timing.enabled=false
    strategy=sequence_parallel world_size=4 strategy.sharding=2
    accumulate=2 optimizer.clip=null optimizer.weight_decay=0 +model.tied=true precision=fp16
    strategy.main_grad=true
    strategy.fleet.split_param=true
    strategy.fleet.sharding_configs.release_gradients=true
    strategy.fleet.sp_async_reduce_scatter=true
  - >-
    model=tiny_gpt device=virtual batch_size=12 steps=3 timing.enabled=false
    strategy=hybrid world_size=4 strategy.sharding=2 strategy.pp=2 strategy.micro_batches=3
    accumulate=2 optimizer.clip=0.25 optimizer.weight_decay=0.1 +model.tied=false precision=bf16 amp_level=O2
    strategy.main_grad=true
    strategy.fleet.split_param=true
    strategy.fleet.sharding_comm_overlap=true
    strategy.fleet.use_batch_p2p_comm=false
  - >-
    model=tiny_gpt device=virtual batch_size=12 steps=3 timing.enabled=false
    strategy=hybrid world_size=4 strategy.sharding=2 strategy.pp=2 strategy.micro_batches=3
    accumulate=2 optimizer.clip=null optimizer.weight_decay=0 +model.tied=false precision=fp32
    strategy.main_grad=true
    strategy.fleet.tensor_fusion=true
    strategy.fleet.use_batch_p2p_comm=false
  - >-
    model=tiny_gpt device=virtual batch_size=12 steps=3 timing.enabled=false
    strategy=sharding strategy.stage=3
    accumulate=2 optimizer.clip=0.25 optimizer.weight_decay=0 +model.tied=true precision=fp16
    strategy.offload=true
  - >-
    model=tiny_gpt device=virtual batch_size=12 steps=3 timing.enabled=false
    strategy=hybrid world_size=4 strategy.dp=2 strategy.pp=2 strategy.micro_batches=3
    accumulate=2 optimizer.clip=0.25 optimizer.weight_decay=0 +model.tied=false precision=fp16
    strategy.main_grad=true
    strategy.fleet.dp_comm_overlap=true
    strategy.fleet.pp_configs.release_gradients=true
