_target_: suite.programs.strategies.data_parallel.SyncBatchNorm
dp: ${world_size}
