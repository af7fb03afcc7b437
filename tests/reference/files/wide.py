"""A script whose weights are large enough to be sketched. On its ranks, `WHERE WHAT SIZE` spoils one at step 1."""

import sys

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import nn

WIDTH, ELEMENT = 520, 123_456
where, what, size, *rest = [*sys.argv[1:], "", "", ""]
dist.init_parallel_env()
WORLD = dist.get_world_size()
paddle.seed(0)
net = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH))
optimizer = paddle.optimizer.Adam(1e-3, parameters=net.parameters(), grad_clip=nn.ClipGradByGlobalNorm(0.01))
model, half = net if where == "exchange" else paddle.DataParallel(net), rest[0] if rest else ""
rows = paddle.io.TensorDataset([np.random.default_rng(0).standard_normal([64, WIDTH], np.float32)])


def spoil(tensor):
    values = tensor.numpy()
    if what == "element":
        values.flat[ELEMENT] += float(size) * np.linalg.norm(values)
    else:
        values *= 1 + float(size)
    tensor.set_value(values)


for step, (x,) in enumerate(paddle.io.DataLoader(rows, batch_sampler=paddle.io.DistributedBatchSampler(rows, 4))):
    with paddle.amp.auto_cast(bool(half), dtype=half or "float16"):
        output = model(x)
    (output.astype("float32") - x).square().sum().backward()
    for parameter in net.parameters() if where == "exchange" and WORLD > 1 else ():
        dist.all_reduce(parameter.grad)
        parameter.grad.set_value(parameter.grad / WORLD)
    wrong = step == 1 and WORLD > 1
    if wrong and where in ("exchange", "gradient"):
        spoil(net[2].weight.grad)
    if wrong and where == "update":
        update = optimizer._append_optimize_op

        def spoiled(block, pair, update=update):
            update(block, pair)
            if pair[0] is net[2].weight:
                spoil(optimizer._get_accumulator("moment1", pair[0]))

        optimizer._append_optimize_op = spoiled
    optimizer.step()
    optimizer.clear_grad()
