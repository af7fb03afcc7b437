"""Randomness that ranks, the reference and other Paddle builds can all repeat."""

from __future__ import annotations

import contextlib
import functools
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import paddle

from suite.devices import attention, generator
from suite.patches import Patches
from suite.trace.arrays import Array

_SEEDERS = random.seed, np.random.seed, paddle.seed
"""Taken before any user's code runs, since some assign to `np.random.seed` where they mean to call it."""


def seed_all(*key: int) -> int:
    seed = int(np.random.SeedSequence(key).generate_state(1)[0] >> 1)
    for function in _SEEDERS:
        function(seed)
    return seed


def next_draws() -> tuple[float, float, float]:
    """One from each global generator. They tell whether anything has drawn since `seed_all`."""
    return random.random(), np.random.random(), paddle.rand([1], "float32").item() if paddle.in_dynamic_mode() else 0


@contextlib.contextmanager
def numpy_initialisers(seed: int) -> Iterator[None]:
    """Layers built eagerly in here keep their initialisers' distributions, but NumPy makes the draws.

    A new random generator in Paddle then leaves every baseline valid.
    """
    rng = np.random.default_rng([seed, 0])

    def normal(shape: list[int], mean: float, deviation: float, *rest: Any) -> Array:
        return rng.standard_normal(shape, np.float32) * deviation + mean

    def uniform(shape: list[int], dtype: Any, low: float, high: float, *rest: Any) -> Array:
        return rng.random(shape, np.float32) * (high - low) + low

    def tensor(draw: Any, dtype_at: int, *arguments: Any) -> paddle.Tensor:
        return paddle.to_tensor(np.asarray(draw(*arguments))).astype(arguments[dtype_at])

    seed_all(seed)
    with Patches("seeded weights") as patches:
        patches.set(paddle._C_ops, "gaussian", functools.partial(tensor, normal, 4))
        patches.set(paddle._C_ops, "uniform", functools.partial(tensor, uniform, 1))
        yield


def disable_dropout() -> None:
    """Paddle's dropout layers, attention and recurrent layers all call these functions, or fused attention."""
    for name in "dropout", "dropout2d", "dropout3d", "alpha_dropout":
        Patches("dropout off").set(paddle.nn.functional, name, lambda x, *arguments, **options: x)

    def attend(call: attention.Attention) -> Any:
        with generator.kept():
            return call.run(rate=0.0)

    attention.tap(Patches("dropout off"), attend)
