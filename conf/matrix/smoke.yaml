# Paddle's five reference programs, at sizes for a laptop. A row may sweep, as in `-m`.
cases:
  - model=simple_net strategy=static_fleet
  - model=resnet50 strategy=static_fleet steps=2 batch_size=4 timing.warmup=1
  - model=mnist_relu_cnn strategy=fp16_allreduce
  - model=pipeline_mlp strategy=auto_pipeline
  - model=conv_bn strategy=sync_batch_norm
  - model=mnist_cnn strategy=data_parallel,single
  - model=simple_net strategy=data_parallel
