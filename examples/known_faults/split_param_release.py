"""How many of two steps finish with `split_param` and `release_gradients`. Should print 2.

In Paddle 3.3.1, `dygraph_sharding_optimizer.py:1231` drops only a stale `main_grad`, and not a stale `grad`.
"""

import paddle
from paddle.distributed import fleet

paddle.distributed.init_parallel_env()
strategy = fleet.DistributedStrategy()
strategy.hybrid_configs = {"dp_degree": 1, "sharding_degree": 2}
strategy.hybrid_configs["sharding_configs"].split_param = True
strategy.hybrid_configs["sharding_configs"].release_gradients = True
fleet.init(is_collective=True, strategy=strategy)

layer, finished = paddle.nn.Linear(32, 32), 0
optimizer = fleet.distributed_optimizer(paddle.optimizer.SGD(parameters=layer.parameters()))
try:
    for _ in range(2):
        layer(paddle.ones([1, 32])).sum().backward()
        optimizer.step()
        optimizer.clear_grad()
        finished += 1
finally:
    print("result:", finished, flush=True)
