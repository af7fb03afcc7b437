"""A data-parallel image classifier. Each word given to it switches on one practice, sound or not."""

import copy
import sys
from pathlib import Path

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import nn

WITH = set(sys.argv[1:])
dist.init_parallel_env()
RANK, WORLD = dist.get_rank(), dist.get_world_size()
paddle.seed(7 + RANK)
np.random.seed(7 + RANK)
if "needs_ranks" in WITH:
    assert WORLD > 1, "start me with the launcher"


def picture(index):
    rng = np.random.default_rng(index + 1000 * RANK * ("own_files" in WITH))
    image = rng.standard_normal([2, 4, rng.integers(3, 7) if "ragged" in WITH else 4], np.float32)
    return image + np.float32(np.random.uniform(-0.1, 0.1)), rng.integers(3)


class Pictures(paddle.io.Dataset):
    def __len__(self):
        return 16 if WITH & {"short_epochs", "own_shuffle"} else 256

    def __getitem__(self, index):
        return picture(index)


class Stream(paddle.io.IterableDataset):
    def __iter__(self):
        return map(picture, range(RANK, 256, WORLD))


def padded(samples):
    width = max(image.shape[-1] for image, _ in samples)
    images = [np.pad(image, [(0, 0), (0, 0), (0, width - image.shape[-1])]) for image, _ in samples]
    return {"image": np.stack(images), "label": np.array([label for _, label in samples]), "names": ["a"] * len(images)}


def loader():
    options = {"collate_fn": padded, "num_workers": 2 * ("workers" in WITH)}
    if "iterable" in WITH:
        return paddle.io.DataLoader(Stream(), batch_size=4, **options)
    if WITH & {"unsharded", "own_files", "own_shuffle", "sliced_by_hand"}:
        return paddle.io.DataLoader(Pictures(), batch_size=4, shuffle="own_shuffle" in WITH, **options)
    sampler = paddle.io.DistributedBatchSampler(Pictures(), 4, shuffle=True)
    return paddle.io.DataLoader(Pictures(), batch_sampler=sampler, **options)


def batches():
    if "no_loader" in WITH:
        yield from (
            {k: paddle.to_tensor(v) for k, v in padded([picture(n + RANK), picture(n + 2)]).items() if k != "names"}
            for n in range(0, 99, 4)
        )
    data = loader()
    if "peeks" in WITH:
        paddle.summary(net, input=next(iter(data))["image"])
    for _ in range(9):
        yield from data


class Signum(paddle.optimizer.Optimizer):
    def step(self):
        for weight in self._parameter_list:
            if weight.grad is not None:
                weight.set_value(weight - self.get_lr() * paddle.tanh(weight.grad) * (1 + RANK * ("odd_rank" in WITH)))


norm = nn.SyncBatchNorm if "synchronised" in WITH or ("converted" in WITH and WORLD > 1) else nn.BatchNorm2D
net = nn.Sequential(
    nn.Conv2D(2, 4, 3), norm(4), nn.Tanh(), nn.AdaptiveAvgPool2D(1), nn.Flatten(), nn.Dropout(0.2), nn.Linear(4, 3)
)
schedule = paddle.optimizer.lr.ExponentialDecay(0.01 * (WORLD if "scaled_rate" in WITH else 1), 0.9)
if "rate_by_rank" in WITH:
    schedule = paddle.optimizer.lr.ExponentialDecay(0.01 * (1 + RANK), 0.9)
optimizer = (Signum if "own_optimizer" in WITH else paddle.optimizer.Adam)(schedule, parameters=net.parameters())
half = "float16" if "fp16" in WITH else "bfloat16" if "bf16" in WITH else None
if "O2" in WITH:
    net, optimizer = paddle.amp.decorate(net, optimizer, "O2", half)
scaler = paddle.amp.GradScaler("fp16" in WITH, 1024.0)
if "resume" in WITH:
    net.set_state_dict(paddle.load("saved/net.pdparams"))
    if "forgets_optimizer" not in WITH:
        optimizer.set_state_dict(paddle.load("saved/net.pdopt"))
model = paddle.DataParallel(net)
average, noise = copy.deepcopy(net), np.random.default_rng(RANK)
average.eval()
accumulate = 4 // WORLD if "fixed_global_batch" in WITH else 1


def loss_of(batch):
    images, labels = batch["image"], batch["label"]
    if "sliced_by_hand" in WITH:
        images, labels = images[RANK::WORLD], labels[RANK::WORLD]
    if "own_noise" in WITH:
        images = images + paddle.to_tensor(noise.standard_normal(images.shape, np.float32))
    with paddle.amp.auto_cast(bool(half), level="O2" if "O2" in WITH else "O1", dtype=half or "float16"):
        logits = model(images)
    if "teacher" in WITH:
        with paddle.no_grad():
            wanted = average(images)
        logits = logits + wanted
    total = nn.functional.cross_entropy(logits.astype("float32"), labels, reduction="sum", ignore_index=0)
    count = (labels > 0).astype("float32").sum() + 1 / WORLD if "counted" in WITH else paddle.to_tensor(4.0)
    if WORLD > 1 and "counted" in WITH and "mean_of_means" not in WITH:
        dist.all_reduce(count)
        count /= WORLD
    if "logs_loss" in WITH:
        dist.all_reduce(total.detach().clone())
    return total / count / accumulate / (WORLD if WITH & {"divided", "divided_then_summed"} else 1)


def evaluate():
    net.eval()
    metric = paddle.metric.Accuracy()
    for number, batch in enumerate(paddle.io.DataLoader(Pictures(), batch_size=8, collate_fn=padded)):
        with paddle.no_grad():
            metric.update(metric.compute(net(batch["image"] * (1 + ("other_evaluation" in WITH))), batch["label"]))
        if number == 1:
            break
    net.train()
    return metric.accumulate()


for step, batch in enumerate(batches()):
    if "divided_then_summed" in WITH:
        with model.no_sync():
            loss_of(batch).backward()
        for weight in (each for each in net.parameters() if each.grad is not None):
            dist.all_reduce(weight.grad)
    else:
        scaler.scale(loss_of(batch)).backward()
    if (step + 1) % accumulate:
        continue
    if "own_clip" in WITH:
        nn.utils.clip_grad_norm_(net.parameters(), 0.01)
    scaler.step(optimizer)
    scaler.update()
    optimizer.clear_grad()
    for _ in range(WORLD if "schedule_per_rank" in WITH else 1):
        schedule.step()
    for mean, weight in zip(average.parameters(), net.parameters(), strict=True):
        if not Path("frozen_average").exists():
            mean.set_value((mean + weight.detach()) / 2)
    if "evaluates" in WITH and step % 2 == 0 and RANK == 0:
        WITH |= {"other_evaluation"} if Path("other_evaluation").exists() else set()
        evaluate()
    if "saves" in WITH and step == 2 and RANK == 0:
        paddle.save(net.state_dict(), "saved/net.pdparams")
        paddle.save({} if Path("empty_checkpoint").exists() else optimizer.state_dict(), "saved/net.pdopt")
