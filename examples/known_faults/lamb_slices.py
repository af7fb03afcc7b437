"""How far one step of Lamb moves an element of a cut weight, in per cent of the uncut move. Should print 100.

In Paddle 3.3.1, `optimizer/lamb.py:284` takes its trust ratio from the slice, and fleet joins no norms for it.
"""

import paddle
from paddle.distributed import fleet

paddle.distributed.init_parallel_env()
strategy = fleet.DistributedStrategy()
strategy.hybrid_configs = {"dp_degree": 1, "mp_degree": 2}
fleet.init(is_collective=True, strategy=strategy)
values, rank = paddle.to_tensor([[1.0, 7.0]]), paddle.distributed.get_rank()


def moved(layer, start, wrap):
    layer.weight.set_value(start)
    optimizer = wrap(paddle.optimizer.Lamb(0.1, always_adapt=True, parameters=layer.parameters()))
    layer.weight.sum().backward()
    optimizer.step()
    return (start - layer.weight)[0, 0].item()


whole = moved(paddle.nn.Linear(1, 2, bias_attr=False), values, lambda optimizer: optimizer)
column = fleet.meta_parallel.ColumnParallelLinear(1, 2, has_bias=False)
print(
    "result:", round(100 * moved(column, values[:, rank : rank + 1].contiguous(), fleet.distributed_optimizer) / whole)
)
