"""How far two steps of SGD move a weight whose gradient is always 1, under `split_param`. Should print 2.

In Paddle 3.3.1, `dygraph_sharding_optimizer.py:988` calls `clear_gradient`, after which the next backward pass no
longer writes into the fused buffer.
"""

import paddle
from paddle.distributed import fleet

paddle.distributed.init_parallel_env()
strategy = fleet.DistributedStrategy()
strategy.hybrid_configs = {"dp_degree": 1, "sharding_degree": 2}
strategy.hybrid_configs["sharding_configs"].split_param = True
fleet.init(is_collective=True, strategy=strategy)

layer = paddle.nn.Linear(32, 32, paddle.nn.initializer.Constant(0), bias_attr=False)
optimizer = fleet.distributed_optimizer(paddle.optimizer.SGD(1.0, parameters=layer.parameters()))
for _ in range(2):
    layer(paddle.ones([1, 32])).sum().backward()
    optimizer.step()
    optimizer.clear_grad()
print("result:", round(-layer.weight.mean().item()))
