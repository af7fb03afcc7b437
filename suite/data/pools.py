"""The samples that a case's ranks are sent. They need no disk, and no library but NumPy."""

from __future__ import annotations

import functools
import math
from pathlib import Path

import numpy as np

from suite.data import mnist
from suite.data.images import Photos
from suite.data.source import Source
from suite.data.text import Text
from suite.errors import UsageError
from suite.schema.case import Case, Data
from suite.schema.messages import Pool

MOST_BYTES = 256 * 2**20
"""A longer run goes through its pool again."""


@functools.lru_cache(maxsize=4)
def source(data: Data) -> Source | None:
    """Read and check the data."""
    if data.name == "synthetic":
        if data.root:
            raise UsageError("data.root is set, but the data is synthetic. Add data=mnist, data=images or data=text.")
        return None
    if data.name == "mnist":
        return mnist.Mnist(Path(data.root) if data.root else mnist.downloaded())
    if not data.root:
        raise UsageError(f"data={data.name} needs data.root.")
    return Photos(Path(data.root)) if data.name == "images" else Text(Path(data.root))


def pool(case: Case, shape: tuple[int, ...]) -> Pool | None:
    return _drawn(case.data, shape, case.seed, case.steps, case.batch_size)


@functools.lru_cache(maxsize=1)  # every launch of a case asks again, and photos are slow to decode
def _drawn(data: Data, shape: tuple[int, ...], seed: int, steps: int, batch_size: int) -> Pool | None:
    found = source(data)
    if found is None or not shape:
        return None
    count = min(steps * batch_size, max(batch_size, MOST_BYTES // math.prod(shape)))
    rng = np.random.default_rng([seed, 4])
    train, test = found.draw(count, shape, rng, test=False), found.draw(batch_size, shape, rng, test=True)
    return Pool("text" if data.name == "text" else "pixels", train, test)
