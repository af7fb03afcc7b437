_target_: suite.programs.strategies.hybrid.Hybrid
mp: ${world_size}
main_grad: null # true adds gradients up in float32, beside their weights
fleet: {} # switches of fleet's DistributedStrategy, by dotted name
