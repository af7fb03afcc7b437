_target_: suite.programs.strategies.data_parallel.Single
world_size: 1
