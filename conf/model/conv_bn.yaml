_target_: suite.models.conv_bn.ConvBn
size: 16 # 224 in the original
channels: 16 # 64 in the original
original_loss: false # the mean of the normalised output, which is zero whatever happens
plan:
  stages: [conv1, norm1, conv2, norm2]
