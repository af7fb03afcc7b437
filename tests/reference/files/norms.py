"""A script with two batch norms, the second of which sees a mean of zero. Each word switches something on."""

import sys

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import nn

WITH = set(sys.argv[1:])
dist.init_parallel_env()
WORLD = dist.get_world_size()
kind = nn.SyncBatchNorm if "synchronised" in WITH else nn.BatchNorm1D
momentum = 0.8 if "other_momentum" in WITH and WORLD > 1 else 0.9
last_shift = False if "fixed_global_batch" in WITH else None
net = nn.Sequential(kind(4, momentum), nn.Linear(4, 4, bias_attr=False), kind(4, bias_attr=last_shift), nn.Tanh())
net.register_buffer("centre", paddle.zeros([4]))
model, optimizer = paddle.DataParallel(net), paddle.optimizer.SGD(0.1, parameters=net.parameters())
rows = paddle.io.TensorDataset([paddle.to_tensor(np.random.default_rng(0).standard_normal([256, 4], np.float32))])
accumulate = 2 // WORLD if "fixed_global_batch" in WITH else 1
for step, (x,) in enumerate(paddle.io.DataLoader(rows, batch_sampler=paddle.io.DistributedBatchSampler(rows, 8)), 1):
    output, weight = model(x), x.abs().mean()
    if "counted" in WITH:
        centre = x.mean(0)
        for each in weight, centre:
            dist.all_reduce(each)
        weight /= WORLD
        net.centre.set_value(centre / (1 if "centre_summed" in WITH else WORLD))
    ((output - x.flip(1)).square().mean() / weight / accumulate).backward()
    if step % accumulate == 0:
        optimizer.step()
        optimizer.clear_grad()
