"""An ordinary data-parallel script. It knows nothing of the suite.

suite run model=script model.file=train.py model.args="--width 64"
"""

import argparse

import numpy as np
import paddle
import paddle.distributed as dist
from network import network
from paddle.io import DataLoader, DistributedBatchSampler, TensorDataset


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--width", type=int, default=32)
    parser.add_argument("--epochs", type=int, default=5)
    options = parser.parse_args()

    dist.init_parallel_env()
    paddle.seed(1)
    features = np.random.default_rng(1).standard_normal((256, 16), np.float32)
    dataset = TensorDataset([paddle.to_tensor(features), paddle.to_tensor(features[:, :4].argmax(1))])
    loader = DataLoader(dataset, batch_sampler=DistributedBatchSampler(dataset, batch_size=8, shuffle=True))

    net = network(options.width)
    model = paddle.DataParallel(net)
    optimizer = paddle.optimizer.Adam(1e-2, parameters=net.parameters())
    for _ in range(options.epochs):
        for inputs, labels in loader:
            loss = paddle.nn.functional.cross_entropy(model(inputs), labels)
            loss.backward()
            optimizer.step()
            optimizer.clear_grad()
            print(f"loss {loss.item()!r}")


if __name__ == "__main__":
    main()
