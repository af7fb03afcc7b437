_target_: suite.programs.strategies.auto_pipeline.AutoPipeline
pp: ${world_size}
environment:
  FLAGS_enable_pir_api: "0"
