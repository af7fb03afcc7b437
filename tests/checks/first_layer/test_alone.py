"""A script's mistakes, traced to a layer of the script as it is when it runs alone."""

import pytest

from tests.support import explained

pytestmark = pytest.mark.slow

SCRIPT = """
import sys

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import nn
from paddle.distributed import fleet
from paddle.distributed.fleet import meta_parallel

layout, mistake = sys.argv[1:] if dist.get_world_size() > 1 else ("alone", "")
dist.init_parallel_env()
if layout in ("mp", "pp"):
    strategy = fleet.DistributedStrategy()
    strategy.hybrid_configs = {"dp_degree": 1, f"{layout}_degree": 2}
    strategy.pipeline_configs = {"accumulate_steps": 2, "micro_batch_size": 4}
    fleet.init(is_collective=True, strategy=strategy)
paddle.seed(1)


class Block(nn.Layer):
    def __init__(self, number):
        super().__init__()
        self.wrong = mistake if number == 1 else ""
        self.norm = nn.LayerNorm(8, epsilon=9e-4 if self.wrong == "epsilon" else 1e-5)
        self.up, self.down = nn.Linear(8, 16), nn.Linear(16, 8)
        if layout == "mp":
            self.up = meta_parallel.ColumnParallelLinear(8, 16, has_bias=True, gather_output=False)
            self.down = meta_parallel.RowParallelLinear(16, 8, has_bias=True, input_is_parallel=True)

    def forward(self, x):
        hidden = self.up(self.norm(x)).tanh()
        if self.wrong == "slice":
            hidden = hidden - hidden.mean(-1, keepdim=True)
        return x + self.down(hidden.detach() if self.wrong == "detached" else hidden) + 0 * hidden.sum()


def criterion(output, label):
    return (output - label).square().mean()


parts = {"stem": nn.Linear(8, 8), "first": Block(0), "second": Block(1), "head": nn.Linear(8, 2)}
if layout == "pp":
    topology = fleet.get_hybrid_communicate_group().topology()
    net = meta_parallel.PipelineLayer(list(parts.values()), topology=topology, loss_fn=criterion)
else:
    net = nn.Sequential(*parts.items())
    net(paddle.randn([3, 8]))
optimizer = paddle.optimizer.SGD(0.1, parameters=net.parameters())
model = paddle.DataParallel(net) if layout == "dp" and mistake != "unwrapped" else net
if layout in ("mp", "pp"):
    model, optimizer = fleet.distributed_model(net), fleet.distributed_optimizer(optimizer)

values = np.random.default_rng(0).standard_normal((64, 10), np.float32)
data = paddle.io.TensorDataset([paddle.to_tensor(values[:, :8]), paddle.to_tensor(values[:, 8:])])
shards = 2 if layout == "dp" else 1
sampler = paddle.io.DistributedBatchSampler(data, 8, shards, dist.get_rank() % shards)
for inputs, labels in paddle.io.DataLoader(data, batch_sampler=sampler):
    if layout == "pp":
        model.train_batch([inputs, labels], optimizer)
        continue
    with paddle.no_grad():
        net(paddle.full([2, 8], dist.get_rank() % shards, "float32"))
    criterion(model(inputs), labels).backward()
    optimizer.step()
    optimizer.clear_grad()
"""
MISTAKES = {
    "dp detached": ("second", "backward"),
    "dp unwrapped": (None, "exchange or update"),
    "mp slice": ("second", "forward"),
    "pp epsilon": ("second.norm", "forward"),
}


@pytest.fixture(scope="module")
def cases(new_project):
    project = new_project()
    project.write("train.py", SCRIPT)
    rows = {name: f"model=script model.file=train.py model.args=[{name.replace(' ', ',')}]" for name in MISTAKES}
    return project.matrix(rows, "device=cpu", "steps=2", "timing.enabled=false")


@pytest.mark.parametrize("name", MISTAKES)
def test_the_layer_is_named(cases, name):
    first = cases[name]["findings"][0]
    assert first["site"], explained(cases[name])
    assert (first["layer"], first["site"]["phase"]) == MISTAKES[name], first
