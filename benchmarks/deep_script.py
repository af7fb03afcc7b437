"""The loop of the bare ranks in `harness.py`, as an ordinary script with a loader.

It takes the millions of weights, and then `clip` if it is to.
"""

import sys

import numpy as np
import paddle
from deep import Deep

BATCH, SAMPLES = 8, 256

paddle.distributed.init_parallel_env()
paddle.seed(0)
workload, rng = Deep(int(sys.argv[1])), np.random.default_rng(0)
inputs, labels = map(np.stack, zip(*(workload.sample(rng) for _ in range(SAMPLES)), strict=True))
data = paddle.io.TensorDataset([inputs.astype("float32"), labels])
sampler = paddle.io.DistributedBatchSampler(data, BATCH)
network = paddle.DataParallel(workload.network())
clip = paddle.nn.ClipGradByGlobalNorm(0.01) if "clip" in sys.argv else None
optimizer = paddle.optimizer.Adam(1e-3, parameters=network.parameters(), grad_clip=clip)
for x, y in paddle.io.DataLoader(data, batch_sampler=sampler):
    workload.loss(network(x), y).backward()
    optimizer.step()
    optimizer.clear_grad()
