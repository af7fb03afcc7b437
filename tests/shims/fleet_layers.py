"""Fleet's parallel layers with their defaults, beside the whole layers that they stand for."""

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import nn
from paddle.distributed import fleet
from paddle.distributed.fleet import meta_parallel
from paddle.distributed.fleet.utils import sequence_parallel_utils as sequence

strategy = fleet.DistributedStrategy()
strategy.hybrid_configs = {"dp_degree": 1, "mp_degree": 2}
fleet.init(is_collective=True, strategy=strategy)
rank = dist.get_rank()
assert dist.ParallelEnv().device_id == rank
rng = np.random.default_rng(0)
up, down, head, x = (paddle.to_tensor(rng.normal(size=s) / 2, "float32") for s in ([4, 6], [6, 4], [4, 8], [6, 2, 4]))
labels = paddle.to_tensor(np.where(rng.random([6, 2, 1]) < 0.2, -100, rng.integers(8, size=[6, 2, 1])))


def holding(layer, whole, axis):
    layer.weight.set_value(paddle.split(whole, 2, axis)[rank])
    return layer


class Net(nn.Layer):
    def __init__(self):
        super().__init__()
        self.up = holding(sequence.ColumnSequenceParallelLinear(4, 6, has_bias=False, gather_output=False), up, 1)
        self.down = holding(sequence.RowSequenceParallelLinear(6, 4, has_bias=False, input_is_parallel=True), down, 0)
        self.head = holding(meta_parallel.ColumnParallelLinear(4, 8, has_bias=False, gather_output=False), head, 1)

    def forward(self, x):
        return self.head(sequence.GatherOp.apply(self.down(self.up(sequence.ScatterOp.apply(x)).tanh())))


net = Net()
optimizer = paddle.optimizer.SGD(0.1, net.parameters())
loss = meta_parallel.ParallelCrossEntropy()(fleet.distributed_model(net)(x * (1 - rank)), labels).sum()
loss.backward()
with paddle.no_grad():
    row = holding(meta_parallel.RowParallelLinear(4, 8, has_bias=False), head, 0)
    np.testing.assert_allclose(row(x), x @ head, atol=1e-5)

for weight in up, down, head:
    weight.stop_gradient = False
expected = nn.functional.cross_entropy((x @ up).tanh() @ down @ head, labels, reduction="sum")
expected.backward()
np.testing.assert_allclose(loss, expected, rtol=1e-5)
for layer, weight, axis in (net.up, up, 1), (net.down, down, 0), (net.head, head, 1):
    np.testing.assert_allclose(layer.weight.grad, paddle.split(weight.grad, 2, axis)[rank], atol=1e-5)
optimizer.step()
