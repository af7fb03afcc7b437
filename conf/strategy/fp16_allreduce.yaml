_target_: suite.programs.fp16_allreduce.Fp16AllReduce
dp: ${world_size}
environment:
  FLAGS_enable_pir_api: "0"
