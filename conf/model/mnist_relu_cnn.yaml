# @package _global_
defaults:
  - override /optimizer: momentum

model:
  _target_: suite.models.mnist_relu_cnn.MnistReluCnn
  plan:
    stages: [conv1, relu1, pool1, conv2, relu2, pool2, flatten, head]
    column: [head]
