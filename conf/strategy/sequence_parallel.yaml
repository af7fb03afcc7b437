_target_: suite.programs.strategies.sequence_parallel.SequenceParallel
dp: 1
sharding: 1
mp: ${suite.rest:${world_size},${.dp},${.sharding},${.pp}}
pp: 1
micro_batches: ${.pp}
chunks: null # how many stretches of the model each pipeline rank holds; more than one interleaves them
main_grad: null # true adds gradients up in float32, beside their weights
fleet: {} # switches of fleet's DistributedStrategy, by dotted name
