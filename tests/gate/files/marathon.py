"""Trains for some epochs and evaluates after each. Its arguments plant what may go wrong late in a run."""

import argparse
import time

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import nn

parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=6)
parser.add_argument("--at", type=int, default=70)
parser.add_argument("--late", default="", help="flip, nan, leave, rate, momentum, rounding, best or mark")
options = parser.parse_args()


class Points(paddle.io.Dataset):
    def __init__(self, seed, size):
        self.x = np.random.RandomState(seed).randn(size, 8).astype("float32")
        self.y = (self.x[:, :3].prod(1) > 0).astype("int64")

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index], self.y[index]


def evaluate(model, points):
    model.eval()
    accuracy = paddle.metric.Accuracy()
    with paddle.no_grad():
        accuracy.update(accuracy.compute(model(paddle.to_tensor(points.x)), paddle.to_tensor(points.y[:, None])))
    model.train()
    return accuracy.accumulate()


def go_wrong(network, optimizer, loss):
    if options.late == "flip" and dist.get_rank() == 1:
        values = network[0].bias.numpy()
        values.view(np.uint32)[0] ^= 1 << 10
        network[0].bias.set_value(values)
    elif options.late == "rate":
        optimizer.set_lr(optimizer.get_lr() / 2)
    elif options.late == "momentum":
        network[1]._momentum = 0.5
    elif options.late == "mark":
        time.sleep(3600)
    return loss + float("nan") if options.late == "nan" and dist.get_rank() == 1 else loss


def main():
    dist.init_parallel_env()
    paddle.seed(0)
    network = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1D(16), nn.Tanh(), nn.Dropout(0.1), nn.Linear(16, 2))
    model, first = paddle.DataParallel(network), {name: each.numpy() for name, each in network.state_dict().items()}
    optimizer = paddle.optimizer.Momentum(0.05, parameters=model.parameters())
    sampler = paddle.io.DistributedBatchSampler(points := Points(0, 400), batch_size=8, shuffle=True)
    loader, step = paddle.io.DataLoader(points, batch_sampler=sampler), 0
    for _ in range(options.epochs):
        for x, y in loader:
            if options.late == "leave" and step == options.at and dist.get_rank() == 1:
                return
            rounded = options.late == "rounding" and step >= 10
            loss = nn.functional.cross_entropy(model(x * 3 / 3 if rounded else x), y)
            (go_wrong(network, optimizer, loss) if step == options.at else loss).backward()
            optimizer.step()
            optimizer.clear_grad()
            step += 1
        print("accuracy", evaluate(network, Points(1, 200)))
    if options.late == "best" and dist.get_rank() == 0:
        network.set_state_dict(first)


main()
