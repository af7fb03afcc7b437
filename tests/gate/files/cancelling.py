"""A script with gradients that are zero or nearly cancel. CHANGE is what a new version of it does otherwise."""

import argparse

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import nn
from paddle.io import DataLoader, DistributedBatchSampler, TensorDataset

CHANGE = "none"


class Network(nn.Layer):
    def __init__(self, kind):
        super().__init__()
        self.first, self.head = nn.Linear(8, 24), nn.Linear(8 if kind == "attention" else 24, 1)
        self.norm = nn.BatchNorm1D(24, data_format="NLC") if kind == "norm" else nn.Identity()
        self.kind = kind

    def forward(self, x):
        x = self.norm(self.first(x))
        if self.kind == "attention":  # the softmax takes no notice of the keys' third of the bias
            query, key, value = x.split(3, axis=-1)
            x = nn.functional.softmax(query @ key.transpose([0, 2, 1])) @ value
        return self.head(paddle.tanh(x).mean(1))


parser = argparse.ArgumentParser()
parser.add_argument("kind", choices=["centred", "norm", "attention"])
parser.add_argument("--optimizer", default="Adam")
parser.add_argument("--seed", type=int, default=0)
options = parser.parse_args()

dist.init_parallel_env()
paddle.seed(options.seed)
features = np.random.default_rng(options.seed).standard_normal((64, 4, 8), np.float32)
data = TensorDataset([paddle.to_tensor(features), paddle.to_tensor(features[:, 0, :1])])
loader = DataLoader(data, batch_sampler=DistributedBatchSampler(data, batch_size=8))
network = Network(options.kind)
model = paddle.DataParallel(network)
optimizer = getattr(paddle.optimizer, options.optimizer)(1e-2, parameters=network.parameters())
bias = network.head.bias if options.kind == "centred" else network.first.bias
for epoch in range(5):
    for inputs, targets in loader:
        error = model(inputs * 3 / 3 if CHANGE != "none" else inputs) - targets
        if options.kind == "centred":  # so the terms of the last bias's gradient nearly cancel
            error = error - 0.999 * error.mean().detach()
        loss = error.square().mean()
        if CHANGE == "real":  # it moves that bias's gradient, and neither the loss nor any other gradient
            loss = loss + {"norm": 2e-3}.get(options.kind, 2e-5) * (bias - bias.detach()).sum()
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
    model.eval()
    with paddle.no_grad():
        print("val_loss", (model(data.tensors[0]) - data.tensors[1]).square().mean().item())
    model.train()
    if dist.get_rank() == 0:
        paddle.save(network.state_dict(), f"epoch{epoch}.pdparams")
