"""Trains a classifier, and tests it after each epoch. It knows nothing of the suite.

With --keep-padding its accuracy is right on one rank, and wrong on several.
"""

import argparse

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import nn
from paddle.io import DataLoader, DistributedBatchSampler, TensorDataset


def points(count, seed):
    features = np.random.default_rng(seed).standard_normal((count, 16), np.float32)
    return TensorDataset([*map(paddle.to_tensor, [features, features[:, :4].argmax(1), np.arange(count)])])


@paddle.no_grad()
def accuracy(net, dataset, keep_padding):
    net.eval()
    rows = []
    for inputs, labels, indices in DataLoader(dataset, batch_sampler=DistributedBatchSampler(dataset, 8)):
        rows += zip(indices.tolist(), (net(inputs).argmax(1) == labels).tolist(), strict=True)
    net.train()
    if dist.get_world_size() > 1:
        dist.all_gather_object(by_rank := [], rows)
        rows = [row for theirs in by_rank for row in theirs]
    if not keep_padding:  # the sampler repeats samples until every rank has as many
        rows = dict(rows).items()
    return np.mean([right for _, right in rows])


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--epochs", type=int, default=50)
    parser.add_argument("--keep-padding", action="store_true")
    options = parser.parse_args()

    dist.init_parallel_env()
    paddle.seed(1)
    train_set, test_set = points(50_000, seed=0), points(1001, seed=1)
    loader = DataLoader(train_set, batch_sampler=DistributedBatchSampler(train_set, 8, shuffle=True))
    net = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 4))
    model = paddle.DataParallel(net)
    optimizer = paddle.optimizer.Adam(1e-2, parameters=net.parameters())
    for epoch in range(options.epochs):
        for inputs, labels, _ in loader:
            nn.functional.cross_entropy(model(inputs), labels).backward()
            optimizer.step()
            optimizer.clear_grad()
        score = accuracy(net, test_set, options.keep_padding)
        if dist.get_rank() == 0:
            print(f"epoch {epoch}: test accuracy {score:.4f}")


if __name__ == "__main__":
    main()
