_target_: suite.programs.strategies.expert_parallel.ExpertParallel
dp: 1 # how many copies of each expert there are
ep: ${suite.rest:${world_size},${.dp}}
