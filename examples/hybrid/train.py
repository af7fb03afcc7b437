"""A small language model under fleet's data and tensor parallelism."""

import argparse

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import nn
from paddle.distributed import fleet
from paddle.distributed.fleet import meta_parallel

parser = argparse.ArgumentParser()
parser.add_argument("--tensor", type=int, default=2, help="the tensor-parallel degree; the other ranks share the data")
parser.add_argument("--inner-norm", action="store_true", help="normalise the feed-forward block's hidden layer")
args = parser.parse_args()

tensor = min(args.tensor, dist.get_world_size())
strategy = fleet.DistributedStrategy()
strategy.hybrid_configs = {"dp_degree": dist.get_world_size() // tensor, "mp_degree": tensor}
dist.init_parallel_env()
fleet.init(is_collective=True, strategy=strategy)
groups = fleet.get_hybrid_communicate_group()
paddle.seed(0)


class Block(nn.Layer):
    def __init__(self, width):
        super().__init__()
        self.norm, self.dropout = nn.LayerNorm(width), nn.Dropout(0.1)
        self.up = meta_parallel.ColumnParallelLinear(width, 4 * width, has_bias=True, gather_output=False)
        self.down = meta_parallel.RowParallelLinear(4 * width, width, has_bias=True, input_is_parallel=True)

    def forward(self, x):
        hidden = nn.functional.gelu(self.up(self.norm(x)))
        if args.inner_norm:  # right on one rank; under tensor parallelism, each rank normalises only its own slice
            hidden = nn.functional.layer_norm(hidden, hidden.shape[-1])
        return x + self.dropout(self.down(hidden))


class Model(nn.Layer):
    def __init__(self, words=64, width=32):
        super().__init__()
        self.embed, self.head = meta_parallel.VocabParallelEmbedding(words, width), nn.Linear(width, words)
        self.blocks = nn.Sequential(Block(width), Block(width))

    def forward(self, tokens):
        return self.head(self.blocks(self.embed(tokens)))


class Text(paddle.io.Dataset):
    def __len__(self):
        return 1024

    def __getitem__(self, index):
        tokens = np.random.default_rng(index).integers(64, size=17)
        return tokens[:-1], tokens[1:]


network = Model()
optimizer = paddle.optimizer.AdamW(1e-3, parameters=network.parameters(), grad_clip=nn.ClipGradByGlobalNorm(1.0))
model, optimizer = fleet.distributed_model(network), fleet.distributed_optimizer(optimizer)
shards, shard = groups.get_data_parallel_world_size(), groups.get_data_parallel_rank()
sampler = paddle.io.DistributedBatchSampler(Text(), 4, num_replicas=shards, rank=shard, shuffle=True)

for tokens, labels in paddle.io.DataLoader(Text(), batch_sampler=sampler):
    loss = nn.functional.cross_entropy(model(tokens), labels)
    loss.backward()
    optimizer.step()
    optimizer.clear_grad()
