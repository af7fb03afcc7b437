_target_: suite.programs.strategies.hybrid.Hybrid
pp: ${world_size}
micro_batches: ${.pp}
chunks: null # how many stretches of the model each pipeline rank holds; more than one interleaves them
main_grad: null # true adds gradients up in float32, beside their weights
fleet: {} # switches of fleet's DistributedStrategy, by dotted name
mark_tied: true # false leaves it to Paddle 3.3, which clips wrongly: see docs/known-faults.md
