_target_: suite.models.mnist_cnn.MnistCnn
plan:
  stages: [conv1, pool1, conv2, pool2, flatten, head]
  column: [head]
