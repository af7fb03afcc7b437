_target_: suite.programs.strategies.semi_auto.${suite.if:${.to_static},SemiAutoStatic,SemiAuto}
dp: 1
mp: ${suite.rest:${world_size},${.dp}}
stage: 0 # what shard_optimizer cuts along dp: 1 the optimizer's state, 2 gradients too, 3 weights too
to_static: false # true trains through dist.to_static, on the PIR
