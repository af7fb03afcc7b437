"""Auto-parallel training, by `Engine.fit` or by `dist.to_static`. Its words choose the layout, and any mistake."""

# ruff: noqa: E402, SIM112 - Paddle reads its flags as it is imported
import os
import sys
import tempfile

WORDS = set(sys.argv[1:])
if "engine" in WORDS:
    os.environ["FLAGS_enable_pir_api"] = "0"

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import nn
from paddle.distributed.fleet import auto

RANKS = dist.get_world_size()
paddle.seed(2)


class Net(nn.Layer):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(8), nn.Linear(8, 16), nn.Linear(16, 8)
        self.dropout, self.head = nn.Dropout(0.2 if "dropout" in WORDS else 0), nn.Linear(8, 4)

    def forward(self, x):
        norm, down = self.norm, self.down
        if "pp" in WORDS:
            norm, down = auto.shard_op(norm, auto.ProcessMesh([0])), auto.shard_op(down, auto.ProcessMesh([1]))
        hidden = self.dropout(nn.functional.gelu(self.up(norm(x)), approximate=True))
        return self.head(self.dropout(down(hidden)))


def sample(index):
    index = np.random.randint(1000) if "random" in WORDS else index
    return np.random.default_rng(index).standard_normal(8, "float32"), np.array([index % 4])


class Indexed(paddle.io.Dataset):
    def __len__(self):
        return 256

    def __getitem__(self, index):
        return sample(index)


class Stream(paddle.io.IterableDataset):
    def __iter__(self):
        return map(sample, range(8))


def loss(output, labels):
    return nn.functional.cross_entropy(output, labels) / (RANKS if "halved" in WORDS else 1)


def optimizer_for(net):
    clip = nn.ClipGradByGlobalNorm(0.05) if "clip" in WORDS else None
    rate = paddle.optimizer.lr.ExponentialDecay(0.01, 0.8) if "schedule" in WORDS else 0.01
    return paddle.optimizer.AdamW(rate, parameters=net.parameters(), grad_clip=clip)


def by_engine():
    if "dynamic" not in WORDS:
        paddle.enable_static()
    net, strategy = Net(), auto.Strategy()
    strategy.auto_mode, strategy.split_data = "semi", True
    strategy.gradient_merge.enable, strategy.gradient_merge.k_steps = "merge" in WORDS, 2
    engine = auto.Engine(net, loss, optimizer_for(net), paddle.metric.Accuracy(), strategy=strategy)
    if "stream" in WORDS:
        engine.fit(Stream(), batch_size=4)
        engine.evaluate(Stream(), batch_size=4)
        engine.predict(Stream(), 1, batch_size=4)
        engine.save(tempfile.mkdtemp() + "/net", training=False)
    engine.fit(Indexed(), batch_size=4)


def by_to_static():
    mesh, net, strategy = dist.ProcessMesh(list(range(RANKS)), dim_names=["x"]), Net(), dist.Strategy()
    cuts = {"up.weight": 1, "up.bias": 0, "down.weight": 0} if "mp" in WORDS else {}
    for name, weight in list(net.named_parameters()):
        layer, _, own = name.partition(".")
        placement = dist.Shard(cuts[name]) if name in cuts else dist.Replicate()
        setattr(getattr(net, layer), own, dist.shard_tensor(weight, mesh, [placement]))
    strategy.gradient_merge.enable, strategy.gradient_merge.k_steps = "merge" in WORDS, 2
    loader = paddle.io.DataLoader(Indexed(), batch_size=4)
    loader = dist.shard_dataloader(loader, [mesh], shard_dims=None if "mp" in WORDS else "x")
    optimizer = optimizer_for(net)
    model = dist.to_static(net, loader, loss, optimizer, strategy)
    for inputs, labels in loader():
        model.train()
        print(model(inputs, labels))
        if "schedule" in WORDS:
            optimizer._learning_rate.step()
        if "evaluates" in WORDS:
            model.eval()
            print(model(inputs, labels))


by_engine() if "engine" in WORDS else by_to_static()
