"""A tagger, trained as users' scripts train one. Each word given to it chooses a layout, a practice or a mistake."""

import contextlib
import sys

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import nn
from paddle.distributed import fleet
from paddle.distributed.fleet import meta_parallel
from paddle.distributed.fleet.utils.hybrid_parallel_util import fused_allreduce_gradients

WITH, RANK, WORLD = set(sys.argv[1:]), dist.get_rank(), dist.get_world_size()
SLICES, STAGES = (WORLD if layout in WITH else 1 for layout in ("tensor", "pipeline"))
SHARDS = WORLD // SLICES // STAGES
strategy = fleet.DistributedStrategy()
strategy.hybrid_configs = {"dp_degree": SHARDS, "mp_degree": SLICES, "pp_degree": STAGES}
strategy.pipeline_configs = {"accumulate_steps": 2, "micro_batch_size": 2}
dist.init_parallel_env()
fleet.init(is_collective=True, strategy=strategy)
paddle.seed(1)


class Sentences(paddle.io.Dataset):
    def __len__(self):
        return 16 if "own_shuffle" in WITH else 400

    def __getitem__(self, index):
        return np.random.default_rng(index).integers(1, 30, 3 + index * index % 7 if "ragged" in WITH else 5)


def padded(sentences):
    longest = max(map(len, sentences))
    return np.stack([np.pad(words, (0, longest - len(words))) for words in sentences])


class Mixer(nn.Layer):
    def __init__(self):
        super().__init__()
        self.up = meta_parallel.ColumnParallelLinear(8, 16, has_bias=True, gather_output=False)
        self.down = meta_parallel.RowParallelLinear(16, 8, has_bias=True, input_is_parallel=True)

    def forward(self, x):
        hidden = paddle.tanh(self.up(x))
        return self.down(nn.functional.layer_norm(hidden, hidden.shape[-1]) if "inner_norm" in WITH else hidden)


class AllRanks(paddle.autograd.PyLayer):
    """Every rank's rows. Each rank's loss then sends a gradient to the rows of all."""

    @staticmethod
    def forward(context, rows):
        dist.all_gather(gathered := [], rows)
        return paddle.concat(gathered)

    @staticmethod
    def backward(context, gradient):
        gradient = gradient.clone()
        if "gather_drops_gradient" not in WITH:
            dist.all_reduce(gradient)
        return gradient.chunk(WORLD)[RANK].clone()


def loss_of(scores, words):
    if "contrastive" in WITH:
        own = scores.mean(1)
        similarity = own @ (AllRanks.apply(own) if WORLD > 1 else own).T
        return nn.functional.cross_entropy(similarity, RANK * len(own) + paddle.arange(len(own)))
    terms = paddle.count_nonzero(words).astype("float32")
    if "ragged" in WITH and "mean_of_means" not in WITH and WORLD > 1:
        dist.all_reduce(terms)
        terms = terms / WORLD
    loss = nn.functional.cross_entropy(scores, words, ignore_index=0, reduction="sum") / terms
    return loss / WORLD if "divided_twice" in WITH else loss


def layers():
    return [nn.Embedding(30, 8), Mixer(), Mixer(), nn.Linear(8, 30)]


if STAGES > 1:
    network = meta_parallel.PipelineLayer(
        layers(), topology=fleet.get_hybrid_communicate_group().topology(), loss_fn=loss_of
    )
else:
    network = nn.Sequential(*layers())
schedule = paddle.optimizer.lr.ExponentialDecay(0.01, 0.95)
optimizer = paddle.optimizer.Adam(schedule, parameters=network.parameters(), grad_clip=nn.ClipGradByGlobalNorm(0.05))
model = fleet.distributed_model(network) if WORLD > 1 else network
if SHARDS < WORLD and "optimizer_not_wrapped" not in WITH:
    optimizer = fleet.distributed_optimizer(optimizer)
if "loaded_on_rank_0" in WITH and RANK == 0:
    network.set_state_dict(nn.Sequential(*layers()).state_dict())
if "own_shuffle" in WITH:
    sampler = paddle.io.BatchSampler(Sentences(), shuffle=True, batch_size=4)
else:
    sampler = paddle.io.DistributedBatchSampler(Sentences(), 4, SHARDS, RANK % SHARDS)
unsynchronised = model.no_sync if WORLD > 1 and WITH & {"by_hand", "forward_under_no_sync"} else contextlib.nullcontext

while True:
    for words in paddle.io.DataLoader(Sentences(), batch_sampler=sampler, collate_fn=padded):
        if STAGES > 1:
            model.train_batch([words, words], optimizer, schedule)
            continue
        with unsynchronised():
            loss = loss_of(model(words), words)
        loss.backward()
        if "clipped_before_exchange" in WITH:
            nn.utils.clip_grad_norm_(network.parameters(), 0.01)
        if "by_hand" in WITH and WORLD > 1:
            fused_allreduce_gradients(network.parameters(), None)
        optimizer.step()
        optimizer.clear_grad()
        for _ in range(WORLD if "schedule_per_rank" in WITH else 1):
            schedule.step()
