_target_: suite.programs.sharding.Sharding
dp: ${world_size}
stage: 1 # 1 shards optimizer state, 2 gradients too, 3 weights too
