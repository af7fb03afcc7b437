"""Putting the draws of slices, micro-batches and shards together, into the one that the whole model asks for."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from suite.trace.arrays import Array

Shape = tuple[int, ...]
Slices = Sequence[Array]
"""One draw, as each rank of a tensor-parallel group made it."""


class Joined(NamedTuple):
    values: Array
    doubt: str = ""
    """Why the parts may lie otherwise in the whole."""
    unequal: bool = False
    """Tensor-parallel ranks each drew all of it, and not the same."""


def whole(batches: Sequence[Slices], shape: Shape) -> Joined | None:
    """If the ranks of a group each hold all of it, and agree."""
    agree = all(np.array_equal(each, slices[0]) for slices in batches for each in slices[1:])
    return next(_stacked([slices[0] for slices in batches], shape), None) if agree else None


def sliced(batches: Sequence[Slices], shape: Shape) -> Joined | None:
    first, found = batches[0], list[Joined]()
    for axis in reversed(range(first[0].ndim if len(first) > 1 else 0)):
        parts = [part for slices in batches if (part := _concatenated(slices, axis)) is not None]
        found += itertools.islice(_from_slices(parts, axis, shape), 1) if len(parts) == len(batches) else []
    likely = [each for each in found if not each.doubt]
    if len(likely) > 1 and len(shape) == 3:  # with more axes, the second holds attention's heads
        return likely[-1]._replace(doubt="either of its first two axes may be the sequence")
    return next(iter(likely or found), None)


def along(axis: int, batches: Sequence[Slices], shape: Shape) -> Joined | None:
    parts = [part for slices in batches if (part := _concatenated(slices, axis)) is not None]
    return next(_stacked(parts, shape), None) if len(parts) == len(batches) else None


def unequal(batches: Sequence[Slices], shape: Shape) -> Joined | None:
    """The first rank's, of a group that should have agreed."""
    joined = whole([slices[:1] for slices in batches], shape)
    return joined and joined._replace(unequal=True)


def common(batches: Sequence[Slices], shape: Shape) -> Joined | None:
    """A draw for the batch as a whole, and not for its samples, serves a global batch if the shards agree."""
    joined = whole(batches[:1], shape)
    agree = all(np.array_equal(slices[0], batches[0][0]) for slices in batches)
    return joined if agree else joined and joined._replace(doubt="each shard drew its own")


WAYS = whole, sliced, unequal, common
"""The likeliest first."""


def _from_slices(parts: list[Array], axis: int, shape: Shape) -> Iterator[Joined]:
    """Sequence parallelism puts the sequence first, or folds it into the batch, where the whole model need not."""
    square = axis == 0 and len(shape) > 1 and shape[-1] == shape[-2]
    doubt = "its first axis may hold heads within samples, or samples within heads" if square else ""
    for joined in _stacked(parts, shape, beside=axis):
        yield joined._replace(doubt=joined.doubt or doubt)
    if axis == 0 and parts[0].ndim > 2:
        yield from _stacked([part.swapaxes(0, 1) for part in parts], shape)
    if axis == 0 and (flat := _concatenated(parts, 0)) is not None and flat.size == np.prod(shape):
        yield Joined(flat.reshape(shape), "the ranks hold it in another shape")


def _stacked(parts: list[Array], shape: Shape, beside: int = -1) -> Iterator[Joined]:
    """Along the axis of samples. That is the first, or the second where the sequence comes first."""
    if any(part.ndim != len(shape) for part in parts):
        return
    if len(parts) == 1:
        yield from [Joined(parts[0])] if parts[0].shape == shape else []
        return
    for axis in sorted(range(min(2, len(shape))), key=lambda axis: axis == beside):
        if sum(part.shape[axis] for part in parts) != shape[axis]:
            continue
        room = [[(0, 0 if n == axis else shape[n] - size) for n, size in enumerate(part.shape)] for part in parts]
        lacking = np.array(room)[:, :, 1]
        if lacking.min() == 0 and not lacking.min(axis=0).any():
            padded = [np.pad(part, each) for part, each in zip(parts, room, strict=True)]
            yield Joined(np.concatenate(padded, axis), "its batches are padded unequally" if lacking.any() else "")


def _concatenated(parts: Sequence[Array], axis: int) -> Array | None:
    others = {(part.ndim, part.shape[:axis], part.shape[axis + 1 :]) for part in parts}
    return np.concatenate(parts, axis) if len(others) == 1 and parts[0].ndim > axis else None
