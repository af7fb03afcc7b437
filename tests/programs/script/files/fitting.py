"""Evaluates under `paddle.Model.fit`, or with a model that is split. The first argument says which."""

import sys

import numpy as np
import paddle
import paddle.distributed as dist
import paddle.nn.functional as F
from paddle import nn
from paddle.distributed import fleet
from paddle.distributed.fleet import meta_parallel
from paddle.io import DataLoader, DistributedBatchSampler, TensorDataset

layout, *mistakes = sys.argv[1:]


def points(count, seed):
    x = np.random.default_rng(seed).standard_normal((count, 6)).astype("float32")
    return TensorDataset([paddle.to_tensor(x), paddle.to_tensor(x[:, :4].argmax(1)[:, None])])


def fit():
    dist.init_parallel_env()
    model = paddle.Model(nn.Sequential(nn.Linear(6, 8), nn.Dropout(0.1), nn.Linear(8, 4)))
    model.prepare(
        paddle.optimizer.SGD(0.1, parameters=model.parameters()), nn.CrossEntropyLoss(), paddle.metric.Accuracy()
    )
    model.fit(points(8, 0), points(24, 1), batch_size=4, epochs=3, log_freq=2)
    print(model.evaluate(points(24, 2), batch_size=32))


def split():
    strategy = fleet.DistributedStrategy()
    strategy.hybrid_configs = {{"tensor": "mp_degree", "pipeline": "pp_degree"}.get(layout, "dp_degree"): 2}
    strategy.pipeline_configs = {"micro_batch_size": 2, "accumulate_steps": 2}
    fleet.init(is_collective=True, strategy=strategy)
    if layout == "pipeline":
        parts = [meta_parallel.LayerDesc(nn.Linear, *sizes) for sizes in [(6, 8), (8, 4)]]
        net = meta_parallel.PipelineLayer(parts, num_stages=2, loss_fn=nn.CrossEntropyLoss())
    elif layout == "tensor":
        wide = meta_parallel.ColumnParallelLinear(6, 8, has_bias=True, gather_output=False)
        net = nn.Sequential(wide, nn.Tanh(), meta_parallel.RowParallelLinear(8, 4, input_is_parallel=True))
    else:
        net = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 4))
    optimizer = paddle.optimizer.AdamW(0.05, parameters=net.parameters())
    if layout == "sharded":
        model, optimizer, _ = dist.sharding.group_sharded_parallel(net, optimizer, "p_g_os", segment_size=1)
    else:
        model, optimizer = fleet.distributed_model(net), fleet.distributed_optimizer(optimizer)
    train_set, shards = points(64, 0), dist.get_world_size() if layout == "sharded" else 1
    for x, y in DataLoader(
        train_set, batch_sampler=DistributedBatchSampler(train_set, 4, shards, dist.get_rank() % shards)
    ):
        model.train()
        if layout == "pipeline":
            model.train_batch([x, y], optimizer)
        else:
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
            optimizer.clear_grad()
        model.eval()
        with paddle.no_grad():
            batches = DataLoader(points(12, 1), batch_size=4)
            if layout == "pipeline":
                loss = sum(model.eval_batch(batch, compute_loss=True) for batch in batches) / 3
            else:
                loss = sum(F.cross_entropy(model(x), y) for x, y in batches) / 3
        if mistakes:
            dist.all_reduce(loss)
        print(f"val_loss {loss.item():.6f}")


fit() if layout == "fit" else split()
