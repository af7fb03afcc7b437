"""Which part of a whole tensor a rank holds. On a mesh axis that none of its placements names, it is replicated."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from suite.trace import spill
from suite.trace.arrays import Array


@dataclass(frozen=True)
class Shard:
    """Elements `start` to `stop` of the `size` along one dimension."""

    axis: str
    dim: int
    """Counted from the last, since some optimizer state has more dimensions in front."""
    start: int
    stop: int
    size: int

    @classmethod
    def even(cls, axis: str, dim: int, length: int, number: int, parts: int) -> Shard:
        return cls(axis, dim, number * length, (number + 1) * length, parts * length)

    def of(self, whole: Array) -> Array:
        return whole.swapaxes(self.dim, 0)[self.start : self.stop].swapaxes(0, self.dim)

    def shape_of_whole(self, part: tuple[int, ...]) -> tuple[int, ...]:
        shape = list(part)
        shape[self.dim] = self.size
        return tuple(shape)


@dataclass(frozen=True)
class FlatShard:
    """Elements `start` to `stop` of a tensor of this shape, laid out in a row, as sharded optimizers hold them."""

    axis: str
    start: int
    stop: int
    shape: tuple[int, ...]

    def of(self, whole: Array) -> Array:
        return whole.reshape(-1)[self.start : self.stop]

    def shape_of_whole(self, part: tuple[int, ...]) -> tuple[int, ...]:
        return self.shape

    @property
    def is_whole(self) -> bool:
        return self.stop - self.start == math.prod(self.shape)


@dataclass(frozen=True)
class Partial:
    """Term `number` of a sum over the axis."""

    axis: str
    number: int


Placements = tuple[Shard | FlatShard | Partial, ...]
"""Each applies to what the ones before it leave."""


def part_of(whole: Array, placements: Placements) -> Array:
    """What a rank with these placements should hold or, for a partial one, what its terms should add up to."""
    for placement in placements:
        whole = whole if isinstance(placement, Partial) else placement.of(whole)
    return whole


def shape_of_whole(part: tuple[int, ...], placements: Placements) -> tuple[int, ...]:
    for placement in reversed(placements):
        part = part if isinstance(placement, Partial) else placement.shape_of_whole(part)
    return part


def assemble(parts: Mapping[Placements, Array]) -> Array:
    """The whole tensor. What no part covers is zero."""
    if () in parts:
        return parts[()]
    first, array = next(iter(parts.items()))
    whole = np.zeros(shape_of_whole(array.shape, first), array.dtype)
    for placements, part in parts.items():
        adds = any(isinstance(placement, Partial) for placement in placements)
        # A flat shard of a shard is no view of the whole, so it goes back through that shard.
        outer = placements[:-1] if isinstance(placements[-1], FlatShard) else placements
        local = np.array(part_of(whole, outer), order="C")
        target = part_of(local, placements[len(outer) :])
        target[...] = target + part if adds else part
        part_of(whole, outer)[...] = local
    return spill.kept(whole)
