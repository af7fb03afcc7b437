"""A few thousand numbers that stand for a tensor of any size, and by which a slice can be held against the whole.

For each dimension, all the other ones are summed away with fixed random weights. What is left of a slice along that
dimension is a slice of what is left of the whole, and the distance of two tensors is about that of what is left.
"""

from __future__ import annotations

import functools
import hashlib
import math
from dataclasses import dataclass, replace

import numpy as np

from suite.trace.arrays import Array, norm

PROJECTIONS = 2
PERIOD = 65_521
"""After how many the weights repeat. A prime, so that they keep out of step with a tensor's rows."""
MOST_PARTS = 64
"""A long dimension is summed in runs, short enough that it can still be cut into this many parts."""


@functools.cache
def _weights(stream: int) -> Array:
    # Not NumPy's generator: two builds are compared, and its streams may change between releases.
    drawn = np.frombuffer(hashlib.shake_128(f"marginals {stream}".encode()).digest(2 * PERIOD), "<i2") / 2**15
    return drawn + np.copysign(0.5, drawn)


def _first(count: int, stream: int) -> Array:
    return _weights(stream)[:count] if count <= PERIOD else np.resize(_weights(stream), count)


def _run(length: int) -> int:
    return max(1, (length & -length) // MOST_PARTS)


def _along(values: Array, dim: int) -> Array:
    before, length = math.prod(values.shape[:dim]), values.shape[dim]
    rows = []
    for number in range(PROJECTIONS):
        rest = (_first(before, 2 * number) @ values.reshape(before, -1)).reshape(length, -1)
        rows.append(rest @ _first(rest.shape[1], 2 * number + 1))
    return np.stack(rows).reshape(PROJECTIONS, -1, _run(length)).sum(2)


@dataclass(frozen=True)
class Marginals:
    shape: tuple[int, ...]
    sums: tuple[bytes, ...]
    """By dimension. NaN and infinity count as zero in them."""
    non_finite: int = 0

    @classmethod
    def of(cls, array: Array) -> Marginals:
        """The array must not be empty."""
        values = np.atleast_1d(array).astype(np.float64)
        strange = ~np.isfinite(values)
        values[strange] = 0
        sums = tuple(_along(values, dim).tobytes() for dim in range(values.ndim))
        return cls(values.shape, sums, int(np.count_nonzero(strange)))

    def along(self, dim: int, run: int | None = None) -> Array:
        """With `run`, summed in runs of that length."""
        own = _run(self.shape[dim])
        return np.frombuffer(self.sums[dim]).reshape(PROJECTIONS, -1, (run or own) // own).sum(2)

    @property
    def size(self) -> float:
        """What the norm of the sums along any one dimension is, more or less."""
        return norm(np.frombuffer(b"".join(self.sums))) / math.sqrt(len(self.shape))

    def __add__(self, other: Marginals) -> Marginals:
        pairs = zip(self.sums, other.sums, strict=True)
        sums = tuple((np.frombuffer(one) + np.frombuffer(another)).tobytes() for one, another in pairs)
        return Marginals(self.shape, sums, self.non_finite + other.non_finite)

    def __mul__(self, factor: float) -> Marginals:
        return replace(self, sums=tuple((np.frombuffer(each) * factor).tobytes() for each in self.sums))


def apart(part: Marginals, whole: Marginals) -> float | None:
    """The relative distance from the whole or, for one of its equal slices, from the nearest. None for other shapes."""
    if len(part.shape) != len(whole.shape):
        return None
    cut = [dim for dim, length in enumerate(part.shape) if length != whole.shape[dim]]
    if not cut:
        if part.non_finite != whole.non_finite:
            return math.inf
        return _relative((part + whole * -1).size, part.size, whole.size)
    length, whole_length = part.shape[cut[0]], whole.shape[cut[0]]
    parts, run = whole_length // length, _run(whole_length)
    if len(cut) > 1 or whole_length % length or length % run:
        return None
    if part.non_finite > whole.non_finite:
        return math.inf
    slices = np.split(whole.along(cut[0]), parts, axis=1)
    nearest = min(norm(part.along(cut[0], run) - each) for each in slices)
    return _relative(nearest, part.size, whole.size / math.sqrt(parts))


def _relative(distance: float, *sizes: float) -> float:
    return distance / max(sizes) if distance else 0.0
