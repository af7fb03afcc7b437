_target_: suite.programs.hybrid.Hybrid
dp: 1
mp: 1
pp: 1
micro_batches: ${.pp}
mark_tied: true # false leaves it to Paddle 3.3, which clips wrongly: see docs/known-faults.md
