_target_: suite.programs.strategies.data_parallel.DataParallel
dp: ${world_size}
find_unused_parameters: false
