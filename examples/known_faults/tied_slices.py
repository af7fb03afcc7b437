"""How often the global norm counts a weight that two stages share, under `split_param`. Should print 1.

In Paddle 3.3.1, `is_firstly_shared` is copied neither to a slice (`dygraph_sharding_optimizer.py:1194`) nor to a fused
buffer (`tensor_fusion_helper.py:890`).
"""

import paddle
from paddle import nn
from paddle.distributed import fleet
from paddle.distributed.fleet import meta_parallel

paddle.distributed.init_parallel_env()
strategy = fleet.DistributedStrategy()
strategy.hybrid_configs = {"dp_degree": 1, "sharding_degree": 2, "pp_degree": 2}
strategy.hybrid_configs["sharding_configs"].split_param = True
strategy.hybrid_configs["pp_configs"].use_batch_p2p_comm = False
strategy.pipeline_configs = {"accumulate_steps": 1, "micro_batch_size": 1}
fleet.init(is_collective=True, strategy=strategy)
groups = fleet.get_hybrid_communicate_group()


class Add(nn.Layer):
    def __init__(self):
        super().__init__()
        self.weight = self.create_parameter([1024], default_initializer=nn.initializer.Constant(0))

    def forward(self, x):
        return x + self.weight.sum()


parts = [meta_parallel.SharedLayerDesc("tied", Add) for _ in range(2)]
stages = meta_parallel.PipelineLayer(parts, topology=groups.topology(), loss_fn=lambda output, label: output.sum())
weight = stages.shared_layers["tied"].weight
weight.is_firstly_shared = groups.get_stage_id() == 0  # the mark whose absence tied_clip.py shows
optimizer = paddle.optimizer.SGD(1.0, parameters=stages.parameters(), grad_clip=nn.ClipGradByGlobalNorm(1.0))
model, optimizer = fleet.distributed_model(stages), fleet.distributed_optimizer(optimizer)
model.train_batch([paddle.zeros([1, 1]), paddle.zeros([1, 1])], optimizer)
print("result:", round(1 / weight.square().sum().item()))  # a clipped step has a length of 1
