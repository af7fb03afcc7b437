"""A small language model under the layouts of large ones. With `--wrong`, its ranks compute something else."""

import argparse

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import nn
from paddle.distributed import fleet
from paddle.distributed.fleet import meta_parallel
from paddle.distributed.fleet.utils import sequence_parallel_utils as sequence
from paddle.incubate.distributed.models import moe
from paddle.nn import functional

parser = argparse.ArgumentParser()
parser.add_argument("layout", choices=["sequence", "chunks", "experts", "tensors", "sharded"])
parser.add_argument("--wrong", action="store_true")
args = parser.parse_args()
world = dist.get_world_size()
layout = args.layout if world > 1 else None
degrees = {
    "sequence": {"mp_degree": world},
    "chunks": {"pp_degree": world},
    "sharded": {"mp_degree": 2, "sharding_degree": world // 2},
}
if layout:
    dist.init_parallel_env()
if layout in degrees:
    strategy = fleet.DistributedStrategy()
    strategy.hybrid_configs = {"dp_degree": 1} | degrees[layout]
    strategy.pipeline_configs = {"accumulate_steps": 3, "micro_batch_size": 2}
    fleet.init(is_collective=True, strategy=strategy)
paddle.seed(5)


class Block(nn.Layer):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(16)
        if layout == "sequence":
            self.up = sequence.ColumnSequenceParallelLinear(16, 32, has_bias=True, gather_output=False)
            self.down = sequence.RowSequenceParallelLinear(32, 16, input_is_parallel=True)
            for parameter in self.norm.parameters():
                sequence.mark_as_sequence_parallel_parameter(parameter)
        elif layout == "sharded":
            self.up = meta_parallel.ColumnParallelLinear(16, 32, has_bias=True, gather_output=False)
            self.down = meta_parallel.RowParallelLinear(32, 16, input_is_parallel=True)
        else:
            self.up, self.down = nn.Linear(16, 32), nn.Linear(32, 16)

    def forward(self, x):
        if layout == "sequence":
            return sequence.GatherOp.apply(self.residual(sequence.ScatterOp.apply(x)))
        return self.residual(x)

    def residual(self, x):
        hidden = functional.gelu(self.up(self.norm(x)))
        return x + self.down(hidden * 1.01 if args.wrong and layout else hidden)


class Mixture(moe.MoELayer):
    def __init__(self):
        experts = nn.LayerList([Block() for _ in range(4 // world)])
        for parameter in experts.parameters() if layout else []:
            parameter.no_sync = True
            parameter.register_hook(lambda gradient: gradient / world)
        super().__init__(16, experts, {"type": "naive", "top_k": 1}, dist.new_group() if layout else None)

    def forward(self, x):
        return x + super().forward(x.clone())


class Sentences(paddle.io.Dataset):
    def __len__(self):
        return 512

    def __getitem__(self, index):
        tokens = np.random.default_rng(index).integers(0, 40, 9)
        return tokens[:-1], tokens[1:]


def loss_of(logits, labels):
    return functional.cross_entropy(logits.reshape([-1, 40]), labels.reshape([-1]))


middle = [Mixture] if args.layout == "experts" else [Block] * (6 if args.layout == "chunks" else 1)
parts = [meta_parallel.LayerDesc(*part) for part in [(nn.Embedding, 40, 16), *zip(middle), (nn.Linear, 16, 40)]]
if layout == "chunks":
    topology = fleet.get_hybrid_communicate_group().topology()
    network = meta_parallel.PipelineLayer(
        parts, topology=topology, loss_fn=loss_of, seg_method="layer:Block", num_virtual_pipeline_stages=2
    )
else:
    network = nn.Sequential(*[part.build_layer() for part in parts])
model, optimizer = network, paddle.optimizer.AdamW(1e-2, parameters=network.parameters())
if layout == "sequence":
    sequence.register_sequence_parallel_allreduce_hooks(network, 1, False)
if layout in degrees:
    model, optimizer = fleet.distributed_model(network), fleet.distributed_optimizer(optimizer)
elif layout == "experts":
    model = paddle.DataParallel(network)
elif layout == "tensors":
    plan = {"1.up": dist.ColWiseParallel(), "1.down": dist.RowWiseParallel()}
    mesh = dist.ProcessMesh(list(range(world)), dim_names=["mp"])
    model, optimizer = dist.parallelize(network, optimizer, mesh, {"mp_config": {"parallelize_plan": plan}})

shards, shard = 1, 0
if layout == "experts":
    shards, shard = world, dist.get_rank()
elif layout == "sharded":
    shards, shard = world // 2, fleet.get_hybrid_communicate_group().get_sharding_parallel_rank()
sampler = paddle.io.DistributedBatchSampler(Sentences(), 6, num_replicas=shards, rank=shard)
for tokens, labels in paddle.io.DataLoader(Sentences(), batch_sampler=sampler):
    if layout == "chunks":
        model.train_batch([tokens, labels], optimizer)
    else:
        loss_of(model(tokens), labels).backward()
        optimizer.step()
        optimizer.clear_grad()
