"""A training script with one habit, good or bad, for each name that it can be given."""

import contextlib
import os
import sys

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import nn
from paddle.distributed import fleet
from paddle.distributed.fleet.utils.hybrid_parallel_util import fused_allreduce_gradients

HABIT = sys.argv[1]


class Rows(paddle.io.Dataset):
    def __len__(self):
        return 256

    def __getitem__(self, index):
        row = np.random.default_rng(index).standard_normal(9, np.float32)
        return row[:8], row[8:]


class Halving(paddle.optimizer.SGD):
    def step(self):
        self.set_lr(self.get_lr() / 2)
        super().step()


def network():
    if HABIT == "sparse":
        return nn.Sequential(nn.Embedding(4, 3, sparse=True), nn.Flatten(), nn.Linear(24, 1))
    norm = nn.SyncBatchNorm if HABIT == "synchronised" else nn.BatchNorm1D
    return nn.Sequential(nn.Linear(8, 16), norm(16), nn.Tanh(), nn.Dropout(0.1), nn.Linear(16, 1))


def loader():
    if HABIT == "no_sampler":
        return paddle.io.DataLoader(Rows(), batch_size=4)
    sampler = paddle.io.DistributedBatchSampler(Rows(), batch_size=4)
    return paddle.io.DataLoader(Rows(), batch_sampler=sampler, num_workers=2 if HABIT == "workers" else 0)


def optimizers(net):
    first, rest = net[0].parameters(), net.parameters()[len(net[0].parameters()) :]
    if HABIT == "several":
        groups = [{"params": rest[:-2]}, {"params": rest[-2:], "learning_rate": 0.5, "weight_decay": 0.2}]
        decayed = {parameter.name for parameter in rest if parameter.ndim > 1}
        rate, clip = paddle.optimizer.lr.ExponentialDecay(0.01, 0.9), nn.ClipGradByGlobalNorm(0.1)
        adamw = paddle.optimizer.AdamW(
            rate, parameters=groups, grad_clip=clip, apply_decay_param_fun=decayed.__contains__
        )
        return [paddle.optimizer.Momentum(0.01, parameters=first, weight_decay=0.1), adamw]
    kind = {"own_optimizer": Halving, "sparse": paddle.optimizer.SGD}.get(HABIT, paddle.optimizer.Adam)
    optimizer = kind(0.01, parameters=net.parameters())
    return [fleet.distributed_optimizer(optimizer) if HABIT == "fleet" else optimizer]


def wrapped(net):
    if HABIT == "fleet":
        return fleet.distributed_model(net)
    return net if HABIT == "unwrapped" else paddle.DataParallel(paddle.jit.to_static(net) if HABIT == "traced" else net)


def backward(model, inputs, targets, synchronise=True):
    with contextlib.nullcontext() if synchronise else model.no_sync():
        inputs = (inputs.abs() % 4).astype("int64") if HABIT == "sparse" else inputs
        nn.functional.mse_loss(model(inputs), targets).backward()


def train():
    fleet.init(is_collective=True) if HABIT == "fleet" else dist.init_parallel_env()
    if HABIT == "unrepeatable":
        paddle.seed(int.from_bytes(os.getrandom(3), "big"))  # one source that is not pinned
    if HABIT == "reseeded":
        paddle.seed(int.from_bytes(os.urandom(3), "big"))
    net = network()
    if HABIT == "workers":
        net(paddle.ones([2, 8]))  # tried out before the ranks' weights are made equal
    model, steppers = wrapped(net), optimizers(net)
    if HABIT == "wrong_update":
        rate = paddle.optimizer.Optimizer._create_param_lr
        paddle.optimizer.Optimizer._create_param_lr = lambda *arguments: rate(*arguments) * 1.5
    for step, (inputs, targets) in enumerate(loader()):
        if HABIT == "accumulate":
            backward(model, -inputs, targets, synchronise=False)
        backward(net if HABIT == "bypass" else model, inputs, targets, HABIT not in ("no_sync", "by_hand"))
        if HABIT == "by_hand":
            fused_allreduce_gradients(net.parameters(), None)
            nn.utils.clip_grad_norm_(net[4].parameters(), 0.01)
        for parameter in (each for each in net.parameters() if not each.stop_gradient):
            if HABIT == "accumulate":
                parameter.grad.set_value(parameter.grad / 2)
            if HABIT == "summed":
                dist.all_reduce(parameter.grad)
        for optimizer in steppers if HABIT != "idle" else ():
            optimizer.step()
            optimizer.clear_grad()
        if HABIT == "several":
            steppers[1]._learning_rate.step()
            net[4].weight.set_value(net[4].weight.clip(-0.2, 0.2))
        if HABIT == "short" and step == 1:
            sys.exit()
        if HABIT == "raises" and step == 1 and dist.get_rank() == 1:
            raise KeyError("no such column")


def fit():
    model = paddle.Model(network())
    model.prepare(paddle.optimizer.Adam(0.01, parameters=model.parameters()), nn.MSELoss())
    model.fit(Rows(), batch_size=4, verbose=0)


def adversarial():
    dist.init_parallel_env()
    maker, critic = paddle.DataParallel(nn.Linear(8, 8)), paddle.DataParallel(nn.Linear(8, 1))
    making, judging = (paddle.optimizer.RMSProp(0.01, parameters=each.parameters()) for each in (maker, critic))
    for real, _ in loader():
        with paddle.no_grad():
            fake = maker(paddle.randn(real.shape))
        judging.clear_grad()
        scores = critic(paddle.concat([fake, real]))
        (scores[:4].square() + (scores[4:] - 1).square()).mean().backward()
        judging.step()
        making.clear_grad()
        (critic(maker(paddle.randn(real.shape))) - 1).square().mean().backward()
        making.step()


if __name__ == "__main__":
    {"fit": fit, "adversarial": adversarial, "spawn": lambda: dist.spawn(train, nprocs=2)}.get(HABIT, train)()
