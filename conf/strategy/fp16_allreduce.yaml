_target_: suite.programs.strategies.static_fleet.Fp16AllReduce
dp: ${world_size}
environment:
  FLAGS_enable_pir_api: "0"
