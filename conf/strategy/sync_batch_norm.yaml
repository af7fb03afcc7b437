_target_: suite.strategies.sync_batch_norm.SyncBatchNorm
dp: ${world_size}
