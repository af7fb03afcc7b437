"""How many of two steps finish with `split_param`, `comm_overlap` and a loss scaler. Should print 2.

In Paddle 3.3.1, `fleet/scaler.py:70` wants `_comm_buffers`, which that optimizer lacks.
"""

import paddle
from paddle.distributed import fleet

paddle.distributed.init_parallel_env()
strategy = fleet.DistributedStrategy()
strategy.hybrid_configs = {"dp_degree": 1, "sharding_degree": 2}
strategy.hybrid_configs["sharding_configs"].split_param = True
strategy.hybrid_configs["sharding_configs"].comm_overlap = True
fleet.init(is_collective=True, strategy=strategy)

layer = paddle.nn.Linear(32, 32)
optimizer = fleet.distributed_optimizer(paddle.optimizer.SGD(parameters=layer.parameters()))
scaler, finished = fleet.distributed_scaler(paddle.amp.GradScaler()), 0
try:
    for _ in range(2):
        with paddle.amp.auto_cast():
            loss = layer(paddle.ones([1, 32])).sum()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.clear_grad()
        finished += 1
finally:
    print("result:", finished, flush=True)
