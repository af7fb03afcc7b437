"""How far a step of SGD moves a weight that two stages share, under `split_param` and overlap. Should print [3].

In Paddle 3.3.1, `pipeline_parallel.py:1274` adds up the stages' gradients after each stage has reduced only its own
slice, and the stages cut the weight at different places.
"""

import paddle
from paddle import nn
from paddle.distributed import fleet
from paddle.distributed.fleet import meta_parallel
from paddle.distributed.fleet.utils import mix_precision_utils as mixed

paddle.distributed.init_parallel_env()
strategy = fleet.DistributedStrategy()
strategy.hybrid_configs = {"dp_degree": 1, "sharding_degree": 2, "pp_degree": 2}
strategy.hybrid_configs["sharding_configs"].split_param = True
strategy.hybrid_configs["pp_configs"].sharding_comm_overlap = True
strategy.hybrid_configs["pp_configs"].use_batch_p2p_comm = False
strategy.pipeline_configs = {"accumulate_steps": 1, "micro_batch_size": 1}
fleet.init(is_collective=True, strategy=strategy)
groups = fleet.get_hybrid_communicate_group()
shard = groups.get_sharding_parallel_rank()


class Add(nn.Layer):
    def __init__(self, size):
        super().__init__()
        self.weight = self.create_parameter([size], default_initializer=nn.initializer.Constant(0))

    def forward(self, x):
        return x + (1 + shard) * self.weight.sum()  # a gradient of 1 on one shard, and of 2 on the other


shared = [meta_parallel.SharedLayerDesc("tied", Add, None, "weight", 1024) for _ in range(2)]
# The stages' other weights differ in size, so the shared one is cut at another place in each.
parts = [shared[0], meta_parallel.LayerDesc(Add, 256), meta_parallel.LayerDesc(Add, 768), shared[1]]
stages = meta_parallel.PipelineLayer(parts, topology=groups.topology(), loss_fn=lambda output, label: output.sum())
mixed.MixPrecisionLayer(stages)  # gives each weight a main_grad
optimizer = mixed.MixPrecisionOptimizer(paddle.optimizer.SGD(1.0, parameters=stages.parameters()))
model, optimizer = fleet.distributed_model(stages), fleet.distributed_optimizer(optimizer)
model.train_batch([paddle.zeros([1, 1]), paddle.zeros([1, 1])], optimizer)
print("result:", sorted({round(-each, 1) for each in stages.shared_layers["tied"].weight.tolist()}))
