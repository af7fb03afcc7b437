name: AdamW
lr: 1.0e-3
options: {beta1: 0.9, beta2: 0.999, epsilon: 1.0e-8}
weight_decay: 0.01
clip: null # the largest global norm
warmup: 0 # steps
decay: 1.0 # multiplies the learning rate at each step after the warm-up
