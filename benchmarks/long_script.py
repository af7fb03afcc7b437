"""Trains a small network for so many steps, and prints when each late one began."""

import sys
import time

import numpy as np
import paddle
from paddle import nn

WARM_UP, MOST_KEPT = 100, 20_000
model, steps = sys.argv[1], int(sys.argv[2])

paddle.distributed.init_parallel_env()
paddle.seed(0)
if model == "cnn":
    blocks = ((nn.Conv2D(a, b, 5), nn.ReLU(), nn.MaxPool2D(2)) for a, b in ((1, 20), (20, 50)))
    network = nn.Sequential(*(layer for block in blocks for layer in block), nn.Flatten(), nn.Linear(800, 10))
else:
    network = nn.Sequential(nn.Flatten(), nn.Linear(784, 10))
network, rng = paddle.DataParallel(network), np.random.default_rng(paddle.distributed.get_rank())
optimizer = paddle.optimizer.SGD(0.01, parameters=network.parameters())
began = []
for step in range(steps):
    if WARM_UP <= step < MOST_KEPT:
        began.append(round(time.monotonic(), 4))
    x, y = paddle.to_tensor(rng.random((8, 1, 28, 28), "float32")), paddle.to_tensor(rng.integers(10, size=8))
    nn.functional.cross_entropy(network(x), y).backward()
    optimizer.step()
    optimizer.clear_grad()
print("began:", *began)
