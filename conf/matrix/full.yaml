# Paddle's five reference programs at their original sizes.
cases:
  - model=simple_net strategy=static_fleet
  - model=resnet50 model.size=224 strategy=static_fleet
  - model=mnist_relu_cnn strategy=fp16_allreduce batch_size=2 steps=5
  - model=pipeline_mlp model.width=1024 strategy=auto_pipeline batch_size=2 steps=40
  - model=conv_bn model.size=224 model.channels=64 strategy=sync_batch_norm batch_size=32 steps=2 timeout=900
  - model=mnist_cnn strategy=data_parallel batch_size=2 steps=5
