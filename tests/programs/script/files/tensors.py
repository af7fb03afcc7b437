"""A classifier whose ranks are arranged by distributed tensors, or by hand. Words say how."""

import sys

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import nn
from paddle.distributed.auto_parallel.api import dtensor_from_local

WITH, WORLD = set(sys.argv[1:]), dist.get_world_size()
dist.init_parallel_env()
paddle.seed(3)
rng = np.random.default_rng(0)
data = paddle.io.TensorDataset([paddle.to_tensor(rng.random([64, 6], np.float32)), paddle.arange(64) % 3])
hidden = 8 // WORLD if "by_hand" in WITH else 8
net = nn.Sequential(nn.Linear(6, hidden), nn.Tanh(), nn.Linear(hidden, 3))
grid = np.arange(4).reshape(2, 2) if {"batches", "weights"} <= WITH else np.arange(2)
mesh = dist.ProcessMesh(grid, dim_names=["dp", "y"][: grid.ndim])
whole = [dist.Replicate()] * (grid.ndim - 1)
if "weights" in WITH:
    net[0].weight = dist.shard_tensor(net[0].weight, mesh, [*whole, dist.Shard(1)])
    net[2].weight = dist.shard_tensor(net[2].weight, mesh, [*whole, dist.Shard(0)])
optimizer = paddle.optimizer.AdamW(1e-2, parameters=net.parameters())

shards = 2 if "own_parts" in WITH and WORLD > 1 else 1
sampler = paddle.io.DistributedBatchSampler(data, 4, shards, dist.get_rank() * shards // WORLD)
for batch in paddle.io.DataLoader(data, batch_sampler=sampler):
    distribute = dtensor_from_local if "own_parts" in WITH else dist.shard_tensor
    inputs, labels = (distribute(each, mesh, [dist.Shard(0), *whole]) if "batches" in WITH else each for each in batch)
    logits = net(inputs) * (1.01 if "wrong" in WITH and WORLD > 1 else 1)
    nn.functional.cross_entropy(logits, labels).backward()
    optimizer.step()
    optimizer.clear_grad()
