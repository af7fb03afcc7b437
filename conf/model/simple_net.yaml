_target_: suite.models.simple_net.SimpleNet
width: 784
plan:
  stages: [fc1, relu1, fc2, relu2, fc3, relu3]
  column: [fc1]
  row: [fc2]
