_target_: suite.strategies.single.Single
world_size: 1
