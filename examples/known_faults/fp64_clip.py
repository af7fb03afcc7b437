"""A float64 step under fleet, with gradients clipped to norm 1 and a learning rate of 1. Should print 1.

In Paddle 3.3.1, fleet's clipping leaves float64 gradients out of the global norm.
"""

import paddle
from paddle.distributed import fleet

paddle.distributed.init_parallel_env()
strategy = fleet.DistributedStrategy()
strategy.hybrid_configs = {"dp_degree": 1, "sharding_degree": 2}
fleet.init(is_collective=True, strategy=strategy)

paddle.set_default_dtype("float64")
model = fleet.distributed_model(paddle.nn.Linear(1, 1))
clip = paddle.nn.ClipGradByGlobalNorm(1.0)
optimizer = fleet.distributed_optimizer(paddle.optimizer.SGD(1.0, model.parameters(), grad_clip=clip))
before = [parameter.item() for parameter in model.parameters()]
model(paddle.full([1, 1], 100.0)).sum().backward()
optimizer.step()
print("result:", round(sum((p.item() - old) ** 2 for p, old in zip(model.parameters(), before, strict=True)) ** 0.5))
