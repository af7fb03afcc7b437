name: SGD
lr: 1.0e-3
options: {}
weight_decay: 0.0
clip: null # the largest global norm
warmup: 0 # steps
decay: 1.0 # multiplies the learning rate at each step after the warm-up
