_target_: suite.programs.single.Single
world_size: 1
