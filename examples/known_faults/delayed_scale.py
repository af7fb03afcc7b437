"""How many of two steps on four ranks finish with `delay_scale_loss` and `dp_comm_overlap`. Should print 2.

In Paddle 3.3.1, `pipeline_parallel.py:1797` replaces `main_grad`, which must stay in its buffer.
"""

import paddle
from paddle import nn
from paddle.distributed import fleet
from paddle.distributed.fleet.utils import mix_precision_utils as mixed

paddle.distributed.init_parallel_env()
strategy = fleet.DistributedStrategy()
strategy.hybrid_configs = {"dp_degree": 2, "pp_degree": 2}
strategy.hybrid_configs["pp_configs"].delay_scale_loss = True
strategy.hybrid_configs["pp_configs"].dp_comm_overlap = True
strategy.hybrid_configs["pp_configs"].use_batch_p2p_comm = False
strategy.pipeline_configs = {"accumulate_steps": 2, "micro_batch_size": 1}
fleet.init(is_collective=True, strategy=strategy)

stages = fleet.meta_parallel.PipelineLayer([nn.Linear(4, 4), nn.Linear(4, 4)], 2, loss_fn=nn.MSELoss())
mixed.MixPrecisionLayer(stages)  # gives each weight a main_grad
optimizer = mixed.MixPrecisionOptimizer(paddle.optimizer.SGD(parameters=stages.parameters()))
model, optimizer, finished = fleet.distributed_model(stages), fleet.distributed_optimizer(optimizer), 0
try:
    for _ in range(2):
        model.train_batch([paddle.ones([2, 4]), paddle.ones([2, 4])], optimizer)
        finished += 1
finally:
    print("result:", finished, flush=True)
