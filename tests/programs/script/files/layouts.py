"""A small transformer that cuts itself up with fleet. Words such as `mp=2` and `fused` say how."""

import sys

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import nn
from paddle.distributed import fleet
from paddle.distributed.fleet import meta_parallel as parallel
from paddle.distributed.fleet.utils import mix_precision_utils

WITH = {word.partition("=")[0]: int(word.partition("=")[2] or 1) for word in sys.argv[1:]}
WORLD = 2 if "hard_coded" in WITH else dist.get_world_size()
DP, MP, PP, SHARDING = (WITH.get(axis, 1) if WORLD > 1 else 1 for axis in ("dp", "mp", "pp", "sharding"))
STAGE, WIDTH = WITH.get("stage", 1) if WORLD > 1 else 1, 16
HALF = "bfloat16" if "main_grad" in WITH else "float16" if "fp16" in WITH else None
SCALE = (WIDTH // MP / 4) ** 0.5 if "scaled_by_local_width" in WITH else 2
strategy = fleet.DistributedStrategy()
strategy.hybrid_configs = {"dp_degree": DP, "mp_degree": MP, "pp_degree": PP, "sharding_degree": SHARDING}
strategy.pipeline_configs = {"accumulate_steps": 2, "micro_batch_size": 2}
dist.init_parallel_env()
fleet.init(is_collective=True, strategy=strategy)
groups = fleet.get_hybrid_communicate_group()
paddle.seed(11)
if "hard_coded" in WITH:
    dist.all_reduce(paddle.ones([1]), group=dist.new_group([0, 1]))


class Block(nn.Layer):
    def __init__(self):
        super().__init__()
        self.norm, self.dropout = nn.LayerNorm(WIDTH), nn.Dropout(0.1)
        self.qkv = (
            parallel.ColumnParallelLinear(WIDTH, 3 * WIDTH, has_bias=True, gather_output=False)
            if "fused" in WITH
            else nn.LayerList(
                parallel.ColumnParallelLinear(WIDTH, WIDTH, has_bias=True, gather_output=False) for _ in range(3)
            )
        )
        self.out = parallel.RowParallelLinear(WIDTH, WIDTH, has_bias=True, input_is_parallel=True)

    def forward(self, x):
        y = self.norm(x)
        parts = self.qkv(y).chunk(3, -1) if "fused" in WITH else [project(y) for project in self.qkv]
        if "unusual" in WITH:  # a rank's columns come in an order that depends on the number of ranks
            parts = [parts[(number + MP) % 3] for number in range(3)]
        query, key, value = (part.reshape([0, 0, -1, 4]).transpose([0, 2, 1, 3]) for part in parts)
        mixed = nn.functional.softmax(paddle.matmul(query, key, transpose_y=True) / SCALE) @ value
        mixed = mixed.transpose([0, 2, 1, 3]).flatten(2)
        if "hard_coded" in WITH and MP > 1:
            with parallel.get_rng_state_tracker().rng_state():
                mixed = self.dropout(mixed)
        if "norm_over_a_slice" in WITH:
            mixed = nn.functional.layer_norm(mixed, mixed.shape[-1])
        return x + self.dropout(self.out(mixed))


class Whole(nn.Layer):
    def __init__(self, parts):
        super().__init__()
        self.embed, self.first, self.second, self.head = (part.build_layer() for part in parts)

    def forward(self, tokens):
        return self.head(self.second(self.first(self.embed(tokens))))


class Text(paddle.io.Dataset):
    def __len__(self):
        return 256

    def __getitem__(self, index):
        tokens = np.random.default_rng(index).integers(20, size=7)
        return tokens[:-1], tokens[1:]


def loss_of(logits, labels):
    loss = nn.functional.cross_entropy(logits.astype("float32"), labels)
    return loss / 2 if "divided_twice" in WITH and PP > 1 else loss


parts = [
    parallel.LayerDesc(nn.Embedding, 20, WIDTH),
    *map(parallel.LayerDesc, [Block] * 2),
    parallel.LayerDesc(nn.Linear, WIDTH, 20),
]
net = parallel.PipelineLayer(parts, PP, groups.topology(), loss_fn=loss_of) if PP > 1 else Whole(parts)
matrices = {weight.name for weight in net.parameters() if weight.ndim > 1}
options = {"apply_decay_param_fun": matrices.__contains__} if "decay_by_name" in WITH else {}
clip = nn.ClipGradByGlobalNorm(0.2)
optimizer = paddle.optimizer.AdamW(1e-2, parameters=net.parameters(), grad_clip=clip, multi_precision=True, **options)
if "main_grad" in WITH:
    net = paddle.amp.decorate(net, level="O2", dtype="bfloat16")
    mix_precision_utils.MixPrecisionLayer(net, "bfloat16")
    optimizer = mix_precision_utils.MixPrecisionOptimizer(optimizer)
elif "fp16" in WITH:
    net = paddle.amp.decorate(net, level="O2")
if STAGE > 1:
    model, optimizer, _ = dist.sharding.group_sharded_parallel(
        net, optimizer, ["os_g", "p_g_os"][STAGE - 2], segment_size=64
    )
elif WORLD > 1:
    model = fleet.distributed_model(net)
    optimizer = optimizer if "not_wrapped" in WITH else fleet.distributed_optimizer(optimizer)
else:
    model = net

shard = groups.get_data_parallel_rank() * SHARDING + groups.get_sharding_parallel_rank()
if "sharded_by_rank" in WITH:
    sampler = paddle.io.DistributedBatchSampler(Text(), 4)
else:
    sampler = paddle.io.DistributedBatchSampler(Text(), 4, DP * SHARDING, shard)
for tokens, labels in paddle.io.DataLoader(Text(), batch_sampler=sampler):
    with paddle.amp.auto_cast(bool(HALF), level="O2", dtype=HALF or "float16"):
        if PP > 1:
            model.train_batch([tokens, labels], optimizer)
            continue
        loss = loss_of(model(tokens), labels)
    loss.backward()
    optimizer.step()
    optimizer.clear_grad()
