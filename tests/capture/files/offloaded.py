"""Trains in several ways, each plainly and then offloaded, in a process of its own."""

import hashlib
import json
import os

import paddle
from paddle import nn
from paddle.distributed.fleet.utils import recompute

from suite.capture.offloading import Offloader


class Tied(nn.Layer):
    def __init__(self, reentrant):
        super().__init__()
        self.embed, self.reentrant = nn.Embedding(300, 128), reentrant
        self.blocks = nn.LayerList(nn.TransformerEncoderLayer(128, 4, 256) for _ in range(8))

    def forward(self, x):
        x = self.embed(x)
        for number, block in enumerate(self.blocks):
            again = number % 2 and self.reentrant is not None
            x = recompute(block, x, use_reentrant=self.reentrant) if again else block(x)
        return x @ self.embed.weight.T


def train(level, dtype, reentrant):
    paddle.seed(1)
    model, queue = Tied(reentrant), paddle.zeros([2, 8192])
    model.to("virtual")
    optimizer = paddle.optimizer.AdamW(parameters=model.parameters(), grad_clip=nn.ClipGradByGlobalNorm(0.1))
    if level == "O2":
        model, optimizer = paddle.amp.decorate(model, optimizer, level, dtype)
    scaler, x = paddle.amp.GradScaler(dtype == "float16", 2.0**17, decr_every_n_nan_or_inf=9), paddle.arange(32)[None]
    for step in range(3):
        for _ in range(2):
            with paddle.amp.auto_cast(bool(level), level=level or "O1", dtype=dtype):
                loss = nn.functional.cross_entropy(model(x), x)
            scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.clear_grad()
        queue[step % 2].add_(paddle.full([8192], loss.item()))  # through a view
        model.embed.weight.detach().scale_(0.5)  # through another name for its memory
    arrays = [each.numpy() for each in [queue, *model.parameters()]]
    digest = hashlib.sha256(b"".join(each.tobytes() for each in arrays)).hexdigest()
    peak = paddle.base.core.device_memory_stat_peak_value("Allocated", 0)
    return {"digest": digest, "weights": 4 * sum(each.size for each in arrays), "peak": peak}


for way in (None, "bfloat16", None), ("O1", "float16", None), ("O2", "bfloat16", True), ("O2", "float16", False):
    for offloads in False, True:
        if not os.fork():
            if offloads:
                Offloader(paddle.CustomPlace("virtual", 0)).install()
            print(json.dumps(train(*way)), flush=True)
            os._exit(0)
        os.wait()
