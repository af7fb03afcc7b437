"""The random generators of Python, NumPy and Paddle: the seeds of all, and the state of the global ones."""

from __future__ import annotations

import contextlib
import functools
import pickle
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import paddle

from suite.devices import generator
from suite.patches import Function, Patches, look_alike

SEEDERS = random.seed, np.random.seed, paddle.seed
"""As they were before any script or patch."""


def tap_seeds(patches: Patches, chosen: Callable[[Any], Any]) -> None:
    """`chosen` is given each seed that a generator is about to take, and returns another, or None to leave it."""

    def seed(at: int, call: Function, /, *arguments: Any, **options: Any) -> Any:
        other = chosen(next(iter([*arguments[at:], *options.values()]), None))
        return call(*arguments, **options) if other is None else call(*arguments[:at], other)

    for owner, name in (random, "seed"), (np.random, "seed"), (np.random, "default_rng"), (paddle, "seed"):
        patches.around(owner, name)(functools.partial(seed, 0))
    patches.around(random.Random, "seed")(functools.partial(seed, 1))
    for name in "RandomState", "PCG64", "MT19937":
        patches.set(np.random, name, look_alike(np.random, name, functools.partial(seed, 1)))


@contextlib.contextmanager
def seeded(seed: int | None) -> Iterator[None]:
    """Python's and NumPy's, for a while. Paddle's is left alone, since the model may be drawing from it meanwhile."""
    if seed is None:
        yield
        return
    of_python, of_numpy = random.getstate(), np.random.get_state()
    for function in SEEDERS[:2]:
        function(seed)
    try:
        yield
    finally:
        random.setstate(of_python)
        np.random.set_state(of_numpy)


def save() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state(), generator.state()))


def restore(saved: bytes) -> None:
    of_python, of_numpy, own = pickle.loads(saved)
    random.setstate(of_python)
    np.random.set_state(of_numpy)
    generator.restore(own)
