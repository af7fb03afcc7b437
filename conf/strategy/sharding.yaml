_target_: suite.programs.strategies.sharding.Sharding
dp: ${world_size}
stage: 1 # 1 shards optimizer state, 2 gradients too, 3 weights too
offload: null # true keeps the optimizer's state on the host, in stages 2 and 3
fleet: {} # switches of fleet's DistributedStrategy, by dotted name, in stage 1
