"""A job of several epochs, with evaluations and saves. Each word chooses a style, and all but a few are right."""

import itertools
import math
import queue
import sys
import threading
import time

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import io, nn

WITH = set(sys.argv[1:])
dist.init_parallel_env()
RANK, WORLD, BATCH, TESTS = dist.get_rank(), dist.get_world_size(), 4, 203
ACCUMULATED = 2 if "accumulates" in WITH else 1
paddle.seed(3)


def drawn(count, seed):
    features = np.random.default_rng(seed).normal(size=(count, 5)).astype("float32")
    return features, (features[:, :1] * features[:, 1:2]).astype("float32")


class Rows(io.Dataset):
    def __init__(self, count, seed):
        self.features, self.targets = drawn(count, seed)

    def __len__(self):
        return len(self.features)

    def __getitem__(self, index):
        return self.features[index], self.targets[index]


class Flow(io.IterableDataset):
    def __iter__(self):
        for seed in itertools.count() if "endless" in WITH else [0]:
            yield from itertools.islice(zip(*drawn(398, seed), strict=True), RANK, None, WORLD)


class Buckets:
    """A sampler that never asks its data set for a length."""

    def __len__(self):
        return 400 // BATCH // WORLD

    def __iter__(self):
        return iter(np.arange(400).reshape(-1, BATCH)[RANK::WORLD].tolist())


def training_loader():
    data = Rows(409, 0)
    if WITH & {"stream", "endless"}:
        return io.DataLoader(Flow(), batch_size=BATCH)
    if "own_sampler" in WITH:
        return io.DataLoader(data, batch_sampler=Buckets())
    if "own_share" in WITH:
        return io.DataLoader(
            io.Subset(data, range(RANK, 408 + ("uneven" in WITH), WORLD)), batch_size=BATCH, shuffle=True
        )
    if "tensors" in WITH:
        data = io.TensorDataset(list(map(paddle.to_tensor, drawn(409, 0))))
    if "composed" in WITH:
        data = io.random_split(io.ConcatDataset([data, Rows(91, 2)]), [409, 91])[0]
    if "lists" in WITH:
        data = list(zip(*drawn(409, 0), strict=True))
    sampler = io.DistributedBatchSampler(data, BATCH, shuffle=True)
    return io.DataLoader(data, batch_sampler=sampler, num_workers=2 * ("workers" in WITH))


def batches(epoch):
    if "no_loader" in WITH:
        order = np.random.default_rng(epoch).permutation(len(rows))[RANK::WORLD]
        for part in np.split(order, range(BATCH, len(order), BATCH)):
            yield map(paddle.to_tensor, rows[part])
    elif "prefetched" in WITH:
        ahead = queue.Queue(2)
        threading.Thread(target=lambda: [*map(ahead.put, loader), ahead.put(None)], daemon=True).start()
        while (batch := ahead.get()) is not None:
            yield batch
    else:
        yield from training_loader() if "made_anew" in WITH else loader


@paddle.no_grad()
def evaluate():
    if "no_eval_mode" not in WITH:
        network.eval()
    data = tests
    if "own_share" in WITH:
        data = io.Subset(tests, range(RANK, TESTS, WORLD))
        sampler = io.BatchSampler(data, batch_size=5)
    else:
        sampler = io.DistributedBatchSampler(data, 5)
    indices = [data.indices[n] if data is not tests else n for batch in sampler for n in batch]
    errors = [(network(x) - y).square().flatten().tolist() for x, y in io.DataLoader(data, batch_sampler=sampler)]
    everyone = [list(zip(indices, itertools.chain(*errors), strict=True))]
    if WORLD > 1:
        dist.all_gather_object(everyone, everyone.pop())
    by_sample = dict(itertools.chain(*everyone))
    network.train()
    return np.mean([by_sample[n] for n in range(TESTS if "knows_its_tests" in WITH else len(tests))])


@paddle.no_grad()
def training_accuracy():
    network.eval()
    near = paddle.concat([((network(x) - y).abs() < 0.5).astype("float32") for x, y in loader]).mean()
    if WORLD > 1:
        dist.all_reduce(near)
    network.train()
    return float(near) / WORLD


def freeze(layer, frozen):
    for weight in layer.parameters():
        weight.stop_gradient = frozen


def wrapped(layer):
    return paddle.DataParallel(layer, find_unused_parameters=True) if WORLD > 1 else layer


rows, tests = Rows(408, 0), Rows(TESTS, 1)
loader = None if "no_loader" in WITH else training_loader()
network = nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Dropout(0.1), nn.Linear(8, 1))
model = wrapped(network)
freeze(network[0], "unfreezes" in WITH)
schedule = paddle.optimizer.lr.ExponentialDecay(0.05, 0.8)
optimizer = paddle.optimizer.Momentum(schedule, parameters=network.parameters())
if "peeks" in WITH:
    shown = [next(iter(each)) for each in (loader, io.DataLoader(tests, batch_size=5))]
if "high_level" in WITH:
    fitted = paddle.Model(network)
    fitted.prepare(optimizer, nn.MSELoss())
    fitted.fit(rows, tests, batch_size=BATCH, epochs=9, save_dir="saved", verbose=0)
    sys.exit()

for epoch in range(1 if "one_epoch" in WITH else 9):
    if epoch == 1:
        freeze(network[0], "freezes" in WITH)
        if "new_head" in WITH:
            model = nn.Sequential(model, wrapped(head := nn.Linear(1, 1)))
        if WITH & {"new_head", "new_optimizer"}:
            groups = [{"params": each.parameters()} for each in (network[0], network[3])]
            groups += [{"params": head.parameters()}] if "new_head" in WITH else []
            groups[0]["learning_rate"] = 0.1
            optimizer = paddle.optimizer.AdamW(schedule, parameters=groups)
    for number, (x, y) in enumerate(batches(epoch), 1):
        if "evened_out" in WITH and number > len(rows) // WORLD // BATCH:
            break
        if "needs_many_batches" in WITH and number % (len(loader) // 5) == 0:
            print("a fifth is done")
        # Its weight follows the epoch, so a copy must be in the same one.
        loss = nn.functional.mse_loss(model(x), y) * math.sqrt(1 + epoch) / ACCUMULATED
        loss.backward()
        if "rank_1_skips" in WITH and RANK == 1 and len(x) < BATCH:
            continue
        if number % ACCUMULATED == 0 or number == len(loader):
            optimizer.step()
            optimizer.clear_grad()
        if "evaluates_often" in WITH and number % 4 == 0:
            print(f"test error {evaluate():.6f}")
    if "frozen_schedule" not in WITH or epoch == 0:
        schedule.step()
    if "breaks_on_ranks" in WITH and RANK == 1:
        raise KeyError("best")
    while "evaluates_for_ever" in WITH:
        time.sleep(0.5)
        evaluate()
    if "scores_training" in WITH:
        print(f"accuracy {training_accuracy():.6f}")
    if "never_evaluates" not in WITH:
        print(f"epoch {epoch}: test error {evaluate():.6f}")
    if RANK == 0:
        paddle.save(network.state_dict(), "saved/last.pdparams")
