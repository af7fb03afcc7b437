"""`drift` on long runs of a small network on Fashion-MNIST: its false alarms, and the least rise in loss that it sees.

All runs are made in this process. They are perturbed, folded and judged by the suite's own code.
"""

from __future__ import annotations

import argparse
import contextlib
import secrets
from dataclasses import replace

import numpy as np
import paddle
from paddle import nn

from suite.capture import jitter
from suite.checks.drift import curves
from suite.data import idx
from suite.schema.record import TrainingCurve
from tests.support import FASHION_MNIST

STEPS, BATCH, EVALUATED_EVERY, TESTED = 1000, 32, 250, 1000
BASELINES, ROUNDED_EACH = 5, 10
WRONG_LABELS = 0.0025, 0.005, 0.01, 0.02
"""Shares of the labels that a faulty run is given at random."""


def read(part: str, count: int) -> tuple[np.ndarray, np.ndarray]:
    pixels = idx.read(FASHION_MNIST / f"{part}-images-idx3-ubyte.gz", 3)[:count]
    labels = idx.read(FASHION_MNIST / f"{part}-labels-idx1-ubyte.gz", 1)[:count]
    halved = pixels.reshape(count, 14, 2, 14, 2).mean((2, 4), dtype="float32")
    return halved.reshape(count, -1) / 255, labels.astype("int64")


TRAIN, TEST = read("train", 20_000), read("t10k", TESTED)


def train(seed: int, rounding: int = 0, perturbation: int = 0, wrong: float = 0.0) -> TrainingCurve:
    """With `rounding`, each batch is in another order, which changes nothing but how its sums round."""
    paddle.seed(seed)
    network = nn.Sequential(nn.Linear(196, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 10))
    optimizer = paddle.optimizer.SGD(0.2, parameters=network.parameters())
    data, order, folding = np.random.default_rng(seed), np.random.default_rng(rounding), curves.Folding()
    labels = np.where(data.random(len(TRAIN[1])) < wrong, data.integers(10, size=len(TRAIN[1])), TRAIN[1])
    with jitter.install(perturbation) if perturbation else contextlib.nullcontext():
        for step, rows in enumerate(data.integers(len(labels), size=(STEPS, BATCH))):
            batch, observed = order.permutation(rows) if rounding else rows, {}
            loss = nn.functional.cross_entropy(
                network(paddle.to_tensor(TRAIN[0][batch])), paddle.to_tensor(labels[batch])
            )
            loss.backward()
            optimizer.step()
            optimizer.clear_grad()
            if (step + 1) % EVALUATED_EVERY == 0:
                accuracy = float((network(paddle.to_tensor(TEST[0])).numpy().argmax(1) == TEST[1]).mean())
                observed = {"metric Accuracy": (accuracy, accuracy)}
            folding.add([loss.item()], observed)
    return folding.curve()


def measure(seed: int) -> tuple[int, list[tuple[float, bool]]]:
    """False alarms against one baseline; and for each faulty run, its rise in final loss and whether it was caught."""
    runs = [train(seed, perturbation=number) for number in range(1 + curves.PERTURBED_RUNS)]
    baseline = replace(runs[0], spread=curves.spread(runs))
    final = baseline.spread[curves.LOSS][-1]

    def excess(run: TrainingCurve) -> float:
        return max(
            (each.observed or 0) / (each.limit or 1) for each in curves.compare(run, baseline, baseline.spread, "fp32")
        )

    rounded = [train(seed, rounding=1 + number) for number in range(ROUNDED_EACH)]
    faulty = [train(seed, rounding=1, wrong=share) for share in WRONG_LABELS]
    found = [(run.series[curves.LOSS][-1].mean / final.mean - 1, excess(run) > 1) for run in faulty]
    limits = [each for each in curves.compare(runs[0], baseline, baseline.spread, "fp32") if each.step == final.step]
    on_loss, on_accuracy = (each.limit or 0 for each in limits)
    print(f"seed {seed}: final loss {final.mean:.3f} ± {on_loss / final.mean:.1%}, accuracy ± {on_accuracy:.3f}")
    print(f"  rounding alone reaches {max(map(excess, rounded)):.2f} of a limit", flush=True)
    return sum(excess(run) > 1 for run in rounded), found


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=secrets.randbelow(10**6))
    first = parser.parse_args().seed
    results = [measure(seed) for seed in range(first, first + BASELINES)]
    rises = sorted(each for _, found in results for each in found)
    print(f"false alarms: {sum(alarms for alarms, _ in results)} of {BASELINES * ROUNDED_EACH}")
    for caught in True, False:
        print("caught:" if caught else "passed:", ", ".join(f"{rise:+.1%}" for rise, found in rises if found == caught))
