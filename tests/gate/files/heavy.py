"""Eight layers of a mebibyte each, trained in parallel over data, or with each layer cut between the ranks."""

import argparse

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import nn
from paddle.distributed import fleet

parser = argparse.ArgumentParser()
parser.add_argument("--cut", action="store_true")
parser.add_argument("--ballast", type=float, default=0, help="mebibytes that the job holds throughout")
parser.add_argument("--mistake", choices=["summed", "lopsided"])
options = parser.parse_args()
WIDTH = 512

paddle.seed(0)
dist.init_parallel_env()
ballast = paddle.zeros([int(options.ballast * 2**18)])
if options.cut:
    strategy = fleet.DistributedStrategy()
    strategy.hybrid_configs = {"mp_degree": dist.get_world_size()}
    fleet.init(is_collective=True, strategy=strategy)


def block():
    if not options.cut:
        return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH))
    column = fleet.meta_parallel.ColumnParallelLinear(WIDTH, WIDTH, has_bias=True, gather_output=False)
    row = fleet.meta_parallel.RowParallelLinear(WIDTH, WIDTH, input_is_parallel=True)
    return nn.Sequential(column, nn.Tanh(), row)


class Noise(paddle.io.Dataset):
    def __len__(self):
        return 256

    def __getitem__(self, index):
        return np.random.default_rng(index).standard_normal(WIDTH, np.float32)


model = nn.Sequential(*(block() for _ in range(4)))
optimizer = (paddle.optimizer.SGD if options.cut else paddle.optimizer.Adam)(0.001, parameters=model.parameters())
if options.cut:
    model, optimizer = fleet.distributed_model(model), fleet.distributed_optimizer(optimizer)
    loader = paddle.io.DataLoader(Noise(), batch_size=4)
else:
    model = paddle.DataParallel(model)
    loader = paddle.io.DataLoader(Noise(), batch_sampler=paddle.io.DistributedBatchSampler(Noise(), 4))
for x in loader:
    loss = (model(x) - x).square().mean()
    if options.mistake == "lopsided":
        loss = loss * (1 + 0.01 * dist.get_rank())
    loss.backward()
    if options.mistake == "summed":
        with paddle.no_grad():
            model.parameters()[2].grad.scale_(dist.get_world_size())
    optimizer.step()
    optimizer.clear_grad()
