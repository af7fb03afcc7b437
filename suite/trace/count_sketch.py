"""A linear sketch of a large tensor, 64 KiB whatever its size. The sketch of a sum is the sum of the sketches.

Each element is given a random sign, and the tensor is laid out in rows, which are added up: once for each of two prime
widths. A sketch's norm is its tensor's to within 1% or so, and exactly that of a single element. No two elements within
16 million of each other share both of their columns, so they cannot cancel.
"""

from __future__ import annotations

import functools
import hashlib
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from suite.trace import spill

WIDTHS = 4093, 4091
ALONE = 0.999
"""The share of a sketch's squared norm that one element must account for, to be all that it shows."""
_ROWS_AT_ONCE = 16
_WINDOWS = 2**16
"""Each block of rows takes its signs from another place in one table."""


class CountSketch(np.ndarray):
    """An ordinary array, so that whatever is linear works on it unchanged."""


@functools.lru_cache(64)
def signs(count: int, width: int) -> NDArray[Any]:
    # Not NumPy's generator: baselines depend on these signs, and its streams may change between releases.
    stream = hashlib.shake_128(f"signs {width}".encode()).digest(count * width)
    return (np.frombuffer(stream, np.uint8) & 1).astype(np.float32).reshape(count, width) * 2 - 1


@spill.remembered
@np.errstate(all="ignore")  # infinities are for the checks to report
def of(array: NDArray[Any]) -> CountSketch:
    """Only a few rows are summed in the array's own precision, so that a sketch has hardly more rounding than it."""
    flat, folds = array.reshape(-1), [np.zeros(width) for width in WIDTHS]
    table = signs(_ROWS_AT_ONCE * max(WIDTHS) + _WINDOWS, 1).reshape(-1)
    for fold in folds:
        size = _ROWS_AT_ONCE * fold.size
        for number, start in enumerate(range(0, flat.size, size)):
            block = flat[start : start + size]
            block = block if block.size == size else np.pad(block, (0, size - block.size))
            window = table[number % _WINDOWS :][:size]
            fold += np.einsum("ij,ij->j", block.reshape(-1, fold.size), window.reshape(-1, fold.size))
    spill.let_go()
    return (np.concatenate(folds) / math.sqrt(len(WIDTHS))).view(CountSketch)


def if_large(array: NDArray[Any]) -> NDArray[Any]:
    return of(array) if spill.is_large(array) else array


def alike(*arrays: NDArray[Any]) -> tuple[NDArray[Any], ...]:
    """All as sketches, if any is one."""
    if not any(isinstance(each, CountSketch) for each in arrays):
        return arrays
    return tuple(each if isinstance(each, CountSketch) else of(each) for each in arrays)


def lone_element(sketch: NDArray[Any]) -> int | None:
    """The position of the one element that is not zero, modulo the product of the widths."""
    squares = np.split(np.square(sketch), WIDTHS[:1])
    if not all(each.max() > ALONE * each.sum() for each in squares):
        return None
    (first, second), (wide, narrow) = (int(each.argmax()) for each in squares), WIDTHS
    return first + wide * ((second - first) * pow(wide, -1, narrow) % narrow)
