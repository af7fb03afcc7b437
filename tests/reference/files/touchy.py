"""A script whose gradients rounding moves far, since large terms cancel in them. Each word switches something on."""

import sys

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import nn
from paddle.distributed import fleet

WITH, SPLIT = set(sys.argv[1:]), dist.get_world_size() > 1
HALF = "bf16" in WITH
strategy = fleet.DistributedStrategy()
if HALF and SPLIT:
    strategy.hybrid_configs = {"dp_degree": 1, "mp_degree": 2}
fleet.init(is_collective=True, strategy=strategy)
paddle.seed(1)


class Rows(paddle.io.Dataset):
    def __len__(self):
        return 512

    def __getitem__(self, index):
        row = np.random.default_rng(index).standard_normal(9, np.float32)
        return row[:8] + (6 if HALF else 3e4), row[8:]


class Network(nn.Layer):
    def __init__(self):
        super().__init__()
        self.first, self.up, self.down = nn.Linear(8, 8, bias_attr=False), nn.Linear(8, 16), nn.Linear(16, 8)
        if HALF and SPLIT:
            self.up = fleet.meta_parallel.ColumnParallelLinear(8, 16, has_bias=True, gather_output=False)
            self.down = fleet.meta_parallel.RowParallelLinear(16, 8, has_bias=True, input_is_parallel=True)
        self.norm = nn.BatchNorm1D(8) if HALF else nn.SyncBatchNorm(8)
        self.register_buffer("shift", paddle.zeros([8], "float32"))
        self.shift.set_value(np.full(8, 0.5, np.float32))
        self.first.weight.set_value(paddle.randn([8, 8]) / 3)

    def forward(self, x):
        x = self.first(x)
        unreduced = "no_all_reduce" in WITH and SPLIT  # the layer itself sums its input's gradient over the ranks
        x = self.down(nn.functional.linear(x, self.up.weight, self.up.bias) if unreduced else self.up(x))
        return paddle.tanh(self.norm(x.astype("float32")) + self.shift).mean(1, keepdim=True)


# As in PaddleDetection, the loader is started first, and the model then draws its own initial weights.
sampler = paddle.io.DistributedBatchSampler(Rows(), 8, **({"num_replicas": 1, "rank": 0} if HALF else {}))
batches = iter(paddle.io.DataLoader(Rows(), batch_sampler=sampler))
net = Network()
optimizer = paddle.optimizer.SGD(1e-9, parameters=net.parameters())
if HALF:
    net, optimizer = paddle.amp.decorate(net, optimizer, "O2", "bfloat16")
if SPLIT:
    net.first.weight.register_hook(lambda grad: grad * (0.5 if "halved" in WITH else 0.99 if "slight" in WITH else 1))
model = fleet.distributed_model(net)
for x, y in batches:
    assert "only_float32" not in WITH or x.dtype == paddle.float32, "the data must be float32"
    with paddle.amp.auto_cast(HALF, level="O2", dtype="bfloat16"):
        loss = (model(x).astype("float32") - y).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.clear_grad()
