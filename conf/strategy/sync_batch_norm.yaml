_target_: suite.programs.sync_batch_norm.SyncBatchNorm
dp: ${world_size}
