_target_: suite.programs.hybrid.Hybrid
mp: ${world_size}
