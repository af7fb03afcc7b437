"""A script, and a workload, one of whose processes meets with a mishap at step 2."""

import argparse
import errno
import math
import os
import signal
import tempfile
import time
from pathlib import Path

import numpy as np
import paddle
import paddle.distributed as dist

from suite.models.simple_net import SimpleNet


def suffer(mishap):
    if mishap == "memory":
        np.empty(2**60, np.uint8)
    if mishap == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    if mishap == "disk":
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    if mishap == "hang":
        time.sleep(3600)


class Unlucky(SimpleNet):
    """The reference takes two passes for a step, one for each shard."""

    def __init__(self, mishap):
        super().__init__(width=16)
        self.mishap, self.passes = mishap, 0

    def loss(self, *arguments):
        self.passes += 1
        if self.passes == 5 and "PADDLE_TRAINER_ID" not in os.environ:
            suffer(self.mishap)
        return super().loss(*arguments)


def is_probe():
    """The first two copies repeat the shards. Later ones measure rounding."""
    for number in range(2):
        try:
            Path(tempfile.gettempdir(), f"copy{number}").mkdir()
        except FileExistsError:
            continue
        return False
    return True


def train(given):
    dist.init_parallel_env()
    world, noise = dist.get_world_size(), np.random.default_rng(dist.get_rank())
    mishap = given.rank if world > 1 else given.probe if given.probe and is_probe() else given.copy
    rows = paddle.io.TensorDataset([paddle.to_tensor(np.random.default_rng(0).standard_normal([64, 4], np.float32))])
    net = paddle.nn.Linear(4, 2)
    model, optimizer = paddle.DataParallel(net), paddle.optimizer.SGD(0.1, parameters=net.parameters())
    for step, (x,) in enumerate(paddle.io.DataLoader(rows, batch_sampler=paddle.io.DistributedBatchSampler(rows, 4))):
        if len(x) > 4:
            suffer(given.whole)
        if step == 2 or mishap == given.probe:
            suffer(mishap)
        share = float(noise.beta(0.4, 0.4)) if given.mixup else 1.0
        loss = model(share * x + (1 - share) * x.flip(0)).square().mean()
        if given.whole:  # right, as only the global batch can show
            loss = loss * math.sqrt(len(x) * world)
        (loss / (given.divisor if world > 1 else 1)).backward()
        for weight in net.parameters() if given.summed else ():
            dist.all_reduce(weight.grad)
        optimizer.step()
        optimizer.clear_grad()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    for process in "--rank", "--copy", "--probe", "--whole":
        parser.add_argument(process)
    parser.add_argument("--divisor", type=float, default=1.0)
    parser.add_argument("--mixup", action="store_true")
    parser.add_argument("--summed", action="store_true")
    train(parser.parse_args())
