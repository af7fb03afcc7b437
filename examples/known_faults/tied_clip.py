"""How many of two pipeline stages count their tied weight in the global norm. Should print 1.

In Paddle 3.3.1, `PipelineLayer` never sets `is_firstly_shared`.
"""

import paddle
from paddle.distributed import fleet
from paddle.distributed.fleet import meta_parallel

paddle.distributed.init_parallel_env()
paddle.distributed.ParallelEnv._device_id = 0  # a pipeline asks which GPU it is on, even on CPU
strategy = fleet.DistributedStrategy()
strategy.hybrid_configs = {"dp_degree": 1, "pp_degree": 2}
fleet.init(is_collective=True, strategy=strategy)

layers = [meta_parallel.SharedLayerDesc("tied", paddle.nn.Linear, in_features=2, out_features=2) for _ in range(2)]
pipeline = meta_parallel.PipelineLayer(layers, topology=fleet.get_hybrid_communicate_group().topology())
# HybridParallelClipGrad adds a weight to the norm unless this attribute is false.
counted = paddle.to_tensor([int(getattr(pipeline.shared_layers["tied"].weight, "is_firstly_shared", True))])
paddle.distributed.all_reduce(counted)
print("result:", counted.item())
