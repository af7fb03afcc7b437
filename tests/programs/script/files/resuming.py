"""A job with checkpoints. Each argument is a habit or a mistake. It never restores its random state."""

import copy
import json
import sys
import time
from pathlib import Path

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import nn
from paddle.io import DataLoader, DistributedBatchSampler, TensorDataset

on = set(sys.argv[1:]).__contains__
dist.init_parallel_env()
rank, world = dist.get_rank(), dist.get_world_size()
paddle.seed(3)
np.random.seed(rank)
mixer = np.random.default_rng(50 + rank)

SIZE = 200 if on("long_epochs") else 40 if on("by_steps") else 24
points = np.random.default_rng(0).standard_normal((SIZE, 5)).astype("float32")
targets = points[:, :2] * 2
data = TensorDataset([points, targets])
sampler = DistributedBatchSampler(data, 4, shuffle=True)
loader = DataLoader(data, batch_sampler=sampler)

network = nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1D(8), nn.Dropout(0.2), nn.Linear(8, 2))
average = copy.deepcopy(network)
schedule = paddle.optimizer.lr.ExponentialDecay(0.01, 0.9)
optimizer = paddle.optimizer.Adam(schedule, parameters=network.parameters())
model = paddle.DataParallel(network) if world > 1 else network
first_epoch = step = warmed = 0

if on("resume"):
    saved = paddle.load(str(max(Path("saves").glob("*.pdparams"))))
    saved |= json.loads(Path("saves/progress.json").read_text()) if on("json") else {}
    if not on("forgets_weights"):
        network.set_state_dict(saved["network"])
    average.set_state_dict(saved["network" if on("wipes_average") else "average"])
    if not on("forgets_optimizer"):
        optimizer.set_state_dict(saved["optimizer"])
    step = 0 if on("forgets_step") else saved["step"]
    warmed = 0 if on("forgets_warmup") else saved["step"]
    first_epoch = saved["epoch"] + (not on("by_steps")) - on("repeats_epoch")


def save(epoch):
    if rank or on("never_saves") or (on("saves_once") and epoch):
        return
    state = {"network": network.state_dict(), "average": average.state_dict(), "optimizer": optimizer.state_dict()}
    state |= {"began": time.time(), "settings": {"first_epoch": first_epoch}}
    progress = {"epoch": epoch, "step": step}
    paddle.save(state if on("json") else state | progress, f"saves/{epoch if on('numbered') else 'last'}.pdparams")
    if on("json"):
        Path("saves/progress.json").write_text(json.dumps(progress))


def batches():
    if not on("no_loader"):
        yield from loader
        return
    for rows in np.random.permutation(SIZE)[: SIZE // world].reshape(-1, 4):
        yield paddle.to_tensor(points[rows]), paddle.to_tensor(targets[rows])


for epoch in range(first_epoch, 6):
    done = step % len(loader) if on("skips") else 0
    for number, (x, y) in enumerate(batches()):
        if number < done:
            continue
        share = float(mixer.beta(2, 2)) if on("mixup") else 1.0
        output = model(x)
        warmed += 1
        loss = share * (output - y).square().mean() + min(warmed / 50, 1) * output.abs().mean()
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        schedule.step()
        step += 1
        for slow, fast in zip(average.parameters(), network.parameters(), strict=True):
            slow.set_value(0.9 * slow + 0.1 * fast)
        if on("by_steps") and step % 3 == 0:
            save(epoch)
    if on("looks"):
        list(DataLoader(data, batch_size=SIZE))
    if not on("by_steps"):
        save(epoch)
