_target_: suite.programs.hybrid.Hybrid
pp: ${world_size}
micro_batches: ${.pp}
mark_tied: true # false leaves it to Paddle 3.3, which clips wrongly: see docs/known-faults.md
