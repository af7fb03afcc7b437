# @package _global_
defaults:
  - override /model: tiny_gpt

fault:
  _target_: suite.tools.faults.layer.InOperator
  enabled: true
  step: 0
  operator: gelu
  function: "" # such as Tensor.__add__; the operator's name in _C_ops if empty
  backward: false
  size: 0.01
  selftest:
    operators: # each is run for two steps against its control, and the report must name its fault.operator
      - fault.operator=embedding
      - fault.operator=layer_norm
      - fault.operator=softmax
      - fault.operator=gelu
      - fault.operator=transpose
      - fault.operator=matmul
      - fault.operator=flatten
      - fault.operator=reshape
      - model=mnist_cnn fault.operator=conv2d
      - model=mnist_cnn fault.operator=pool2d
      - model=conv_bn fault.operator=batch_norm
      - fault.operator=layer_norm fault.backward=true
      - fault.operator=softmax fault.backward=true
      - fault.operator=gelu fault.backward=true
      - fault.operator=matmul fault.backward=true
      - fault.operator=cross_entropy_with_softmax fault.backward=true
      - fault.operator=embedding fault.backward=true
      - fault.operator=scale fault.function=Tensor.__mul__ fault.backward=true
      - model=mnist_cnn fault.operator=conv2d fault.backward=true
      - model=conv_bn fault.operator=tanh fault.backward=true
