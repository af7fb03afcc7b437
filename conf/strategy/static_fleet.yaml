_target_: suite.programs.strategies.static_fleet.StaticFleet
dp: ${world_size}
fuse_all_reduce: false
gradient_merge: false # over two micro-batches; accumulate=N merges N
micro_batches: ${suite.if:${.gradient_merge},2,1}
recompute: false
passes: [] # names from paddle.distributed.passes, such as fuse_elewise_add_act
fp16_allreduce: false # fleet's own flag, which synchronises nothing: see docs/known-faults.md
environment:
  FLAGS_enable_pir_api: "0"
