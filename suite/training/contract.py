"""What a `Workload` must give. A breach is named here, and not met later as an error in the suite's own code."""

from __future__ import annotations

from typing import Any

import numpy as np
import paddle

from suite.errors import UsageError
from suite.training.tensors import Array, digest
from suite.workload import Workload

SAMPLES_TRIED = 8


def _breach(workload: Workload, member: str, demand: str) -> UsageError:
    return UsageError(f"{type(workload).__name__}.{member} must {demand}.")


def checked_network(workload: Workload, network: Any) -> paddle.nn.Layer:
    if not isinstance(network, paddle.nn.Layer):
        raise _breach(workload, "network", f"return a paddle.nn.Layer, not {type(network).__name__}")
    if all(parameter.stop_gradient for parameter in network.parameters()):
        raise _breach(workload, "network", "have a weight to train")
    return network


def checked_loss(workload: Workload, loss: Any) -> paddle.Tensor:
    if not isinstance(loss, paddle.Tensor) or loss.size != 1:
        found = f"one of shape {list(loss.shape)}" if isinstance(loss, paddle.Tensor) else type(loss).__name__
        raise _breach(workload, "loss", f"return the batch's mean as a tensor of one number, not {found}")
    return loss


def check_samples(workload: Workload) -> None:
    samples = [_sample(workload, seed) for seed in range(SAMPLES_TRIED)]
    if len({tuple(part.shape for part in sample) for sample in samples}) > 1:
        raise _breach(workload, "sample", "always give the same shapes: pad them")
    if any(digest(*sample) != digest(*_sample(workload, seed)) for seed, sample in enumerate(samples)):
        raise _breach(workload, "sample", "draw from `rng` alone: the reference has to repeat its samples")


def _sample(workload: Workload, seed: int) -> list[Array]:
    given: Any = workload.sample(np.random.default_rng(seed))
    try:
        parts = [np.asarray(part) for part in given] if isinstance(given, tuple | list) else []
    except ValueError:  # parts of unequal shapes
        parts = []
    if len(parts) != 2 or any(part.dtype.kind not in "biuf" for part in parts):
        raise _breach(workload, "sample", "return two arrays of numbers, the input and its label: join several inputs")
    return parts
