_target_: suite.models.resnet50.ResNet50
size: 64 # 224 in the original
classes: 1000
plan:
  stages: [conv1, bn1, relu, maxpool, layer1, layer2, layer3, layer4, avgpool, flatten, fc]
  column: [fc]
