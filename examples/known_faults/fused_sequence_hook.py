"""The gradient of a bias that two sequence-parallel ranks share, through the fused hook. Should print 2.

In Paddle 3.3.1, `sequence_parallel_utils.py:166` wants a gradient, and line 213 registers it as a hook that is given
none.
"""

import paddle
from paddle.distributed import fleet
from paddle.distributed.fleet.utils import sequence_parallel_utils as sequence

paddle.distributed.init_parallel_env()
strategy = fleet.DistributedStrategy()
strategy.hybrid_configs = {"dp_degree": 1, "mp_degree": 2}
fleet.init(is_collective=True, strategy=strategy)

layer = paddle.nn.Linear(1, 1)
sequence.mark_as_sequence_parallel_parameter(layer.bias)
sequence.register_sequence_parallel_allreduce_hooks(layer, 1, fuse_sequence_parallel_allreduce=True)
try:
    layer(paddle.ones([1, 1])).sum().backward()
    print("result:", int(layer.bias.grad.item()))
except SystemError as error:
    print("result:", type(error.__cause__).__name__)
