"""A job of short epochs. Each word among its arguments changes one of its habits, for better or worse."""

import copy
import pickle
import random
import sys
from pathlib import Path

import numpy as np
import paddle
import paddle.distributed as dist
import paddle.nn.functional as F
from paddle import nn
from paddle.io import DataLoader, Dataset, DistributedBatchSampler, IterableDataset, get_worker_info

words = set(sys.argv[1:])
dist.init_parallel_env()
rank, world = dist.get_rank(), dist.get_world_size()
paddle.seed(2)
np.random.seed(2 if "one_seed" in words else 2 + rank)


def point(index):
    values = np.random.default_rng(index).standard_normal(4).astype("float32")
    return values, values[:2].argmax()


class Points(Dataset):
    def __init__(self, count, first=0):
        self.order, self.rng = list(range(first, first + count)), np.random.default_rng(rank)

    def __len__(self):
        return len(self.order)

    def __getitem__(self, index):  # samples
        values, label = point(self.order[index])
        if "seeds_each_sample" in words:
            np.random.seed(index)
        if words & {"augmented", "seeds_each_sample"}:
            values += (self.rng if "own_generator" in words else np.random).normal(0, 0.1, 4)
        return values, label


class Stream(IterableDataset):
    def __iter__(self):  # stream
        worker, order = get_worker_info(), list(range(rank, 40, world))
        if "shuffled_apart" in words:
            random.shuffle(order)
        if "fixed_shuffle" in words:
            random.Random(0).shuffle(order)  # stream's shuffle
        return map(point, order[worker.id :: worker.num_workers] if "divided" in words else order)


class ByLength(DistributedBatchSampler):
    def __iter__(self):
        return ([index * 7 % len(self.dataset) for index in batch] for batch in super().__iter__())


class Network(nn.Layer):
    def __init__(self):
        super().__init__()
        plain = words & {"plain", "functional"}
        self.body = nn.Sequential(nn.Linear(4, 8), *([] if plain else [nn.BatchNorm1D(8), nn.Dropout(0.1)]))
        self.head = nn.Linear(8, 2)

    def forward(self, x):
        return self.head(F.dropout(self.body(x), 0.1 * ("functional" in words), training=self.training))


def resume_training():
    (net.head if words & {"head_only", "linear_probe"} else net).train()
    if "frozen_norm" in words or ("frozen_late" in words and epoch):
        net.body[1].eval()


def copy_weights(source):
    for weight, value in zip(net.parameters(), source, strict=True):
        weight.set_value(value)  # swap


def evaluate():
    if "evaluation_seeds" in words:
        paddle.seed(0)  # reseed
    if "frozen_before" in words:
        net.body.eval()
    if "no_eval" not in words:
        net.eval()  # eval
    if words & {"averaged", "swapped_back"}:
        kept = [each.clone() for each in net.parameters()]
        copy_weights(average.parameters())
    loader = DataLoader(test, batch_sampler=DistributedBatchSampler(test, 4, shuffle=True))
    with paddle.set_grad_enabled("with_gradients" in words):
        for x, _ in [(paddle.eye(4), None)] if "no_loader" in words else loader:
            net(x)  # evaluation
    if "swapped_back" in words:
        copy_weights(kept)
    if "left" not in words:
        resume_training()


def batches():
    if "no_loader" in words:
        rng = np.random.default_rng(0 if "same_order" in words else epoch)
        order = np.arange(len(train)) if "unshuffled" in words else rng.permutation(len(train))  # permutation
        for part in np.split(order[rank::world], 5):
            yield [paddle.to_tensor(np.stack(each)) for each in zip(*map(train.__getitem__, part), strict=True)]
        return
    if "same_order" in words:
        sampler.set_epoch(0)
    if "shuffles_itself" in words:
        random.Random(epoch).shuffle(train.order)
    yield from loader  # loader


def save():
    name = f"weights-{rank}.pdparams" if "own_files" in words else "weights.pdparams"
    if "pickled" in words:
        with Path("weights.pkl").open("wb") as file:  # pickle
            pickle.dump(net.head.weight.numpy(), file)
    elif "distributed" in words:
        dist.save_state_dict(net.state_dict(), "checkpoint")
    elif rank == 0 or words & {"all_save", "own_files"}:
        paddle.save(net.state_dict(), name)  # save


train, test, net, epoch = Points(40), Points(12, 100), Network(), 0
average = copy.deepcopy(net)
if "linear_probe" in words:
    net.eval()
    for weight in net.body.parameters():
        weight.stop_gradient = True
sampler = (ByLength if "by_length" in words else DistributedBatchSampler)(
    train, 4, shuffle=not words & {"unshuffled", "by_length"}
)
if "stream" in words:
    loader = DataLoader(Stream(), batch_size=4, num_workers=2)
else:
    loader = DataLoader(train, batch_sampler=sampler, num_workers=2 * ("workers" in words))
optimizer = paddle.optimizer.Momentum(0.05, parameters=net.parameters())

if "hapi" in words:
    fitted = paddle.Model(net)
    fitted.prepare(optimizer, nn.CrossEntropyLoss())

    class EachEpoch(paddle.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            if "same_order" in words:
                sampler.set_epoch(0)
            save()

    fitted.fit(loader, test, batch_size=4, epochs=8, verbose=0, save_dir="saved", callbacks=EachEpoch())  # fit
    sys.exit()

model = paddle.DataParallel(net) if world > 1 else net
copy_weights(average.parameters())
resume_training()
if "evaluates_first" in words:
    evaluate()
group = 2 if words & {"carried", "flushed", "reweighted", "dropped"} else 1
for epoch in range(8):  # noqa: B007  (the functions read it)
    for number, (x, y) in enumerate(batches()):
        if "noise" in words:
            x = x + 0.1 * paddle.randn(x.shape)  # noise
        if "host_noise" in words:
            x = x + paddle.to_tensor(np.random.randn(*x.shape).astype("float32"))  # host
        if "shared_out" in words:
            x = x + paddle.randn([len(x) * world, 4])[rank::world]
        if "pseudo_labels" in words:
            with paddle.no_grad():
                y = net(x).argmax(1)
        last = number == 4 and words & {"flushed", "reweighted"}
        loss = F.cross_entropy(model(x), y)
        loss /= 1 if last and "reweighted" in words else group  # divide
        loss.backward()
        if last or (number + 1) % group == 0:
            optimizer.step()
            optimizer.clear_grad()
            if "clipped" in words:
                copy_weights([each.clip(-0.01, 0.01) for each in net.parameters()])
    if "dropped" in words:
        optimizer.clear_grad()
    if "precise_norm" in words:
        with paddle.no_grad():
            for x, _ in loader:
                net(x)
    evaluate()
    save()
