_target_: suite.strategies.hybrid.Hybrid
mp: ${world_size}
