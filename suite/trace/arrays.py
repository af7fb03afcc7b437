"""Tensors as NumPy arrays, and the few numbers that stand for them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from suite.trace import count_sketch, spill
from suite.trace.kinds import Key, Kind

Array = NDArray[Any]
Named = dict[str, Array]
Tensors = dict[Key, Array]
Sketches = dict[str, tuple[float, ...]]

PROJECTIONS = 8
_ROW = 1024
_STRETCH = 2**20
"""Elements that are widened to float64 at a time."""


def keyed(kind: Kind, arrays: Named) -> Tensors:
    return {Key(kind, name): array for name, array in arrays.items()}


def is_finite(array: Array) -> bool:
    finite = bool(np.isfinite(array).all())
    spill.let_go()
    return finite


def equal(first: Array, second: Array) -> bool:
    same = (first is second and math.isfinite(norm(first))) or np.array_equal(first, second)
    spill.let_go()
    return same


def differences(new: Named, old: Named) -> Iterator[tuple[str, Array]]:
    """One at a time, so that none need be kept."""
    return ((name, array - old[name]) for name, array in new.items())


def dot(first: Array, second: Array) -> float:
    """Summed in float64: squares of small float32 values underflow."""
    total = float(np.einsum("i,i", first.reshape(-1), second.reshape(-1), dtype=np.float64, casting="unsafe"))
    spill.let_go()
    return total


@spill.remembered
def norm(array: Array) -> float:
    return math.sqrt(dot(array, array))


def distance(first: Array, second: Array) -> float:
    """By their sketches, if either is one."""
    first, second = count_sketch.alike(first, second)
    if first.size != second.size:
        return math.inf
    first, second, square = first.reshape(-1), second.reshape(-1), 0.0
    for start in range(0, first.size, _STRETCH):
        one, other = first[start : start + _STRETCH], second[start : start + _STRETCH]
        if not np.array_equal(one, other):
            apart = np.subtract(one, other, dtype=np.float64)
            square += dot(apart, apart)
    spill.let_go()
    return math.sqrt(square)


@spill.remembered
def sketch(array: Array) -> tuple[float, ...]:
    """The norm, then fixed random projections. Two arrays' projections differ by about the arrays' distance."""
    flat = array.reshape(-1)
    rows = flat.size // _ROW
    folded = (count_sketch.signs(rows, 1)[:, 0] @ flat[: rows * _ROW].reshape(rows, _ROW)).astype(np.float64)
    folded[: flat.size - rows * _ROW] += flat[rows * _ROW :]
    spill.let_go()
    return (norm(array), *(folded @ count_sketch.signs(_ROW, PROJECTIONS)).tolist())


def summarised(step: int, last: int) -> bool:
    """Which steps `drift` keeps tensor summaries of: few enough that a baseline file stays small."""
    return step < 3 or step == last or step & (step - 1) == 0


def sketches(gradients: Named, updates: Iterable[tuple[str, Array]], others: Tensors) -> Sketches:
    """By the label that `drift` knows each by. Adam's powers of beta only count the steps, and are left out."""
    found = {f"gradient {name}": sketch(array) for name, array in gradients.items()}
    found |= {f"update {name}": sketch(array) for name, array in updates}
    return found | {f"{key.label} {key.name}": sketch(array) for key, array in others.items() if "pow" not in key.slot}


def nudged(weights: Named, seed: int, size: float) -> Named:
    """Weights moved by rounding-sized noise. A negative size gives the mirror image."""
    rng = np.random.default_rng(seed)
    return {
        name: spill.kept((array + array * (size * (2 * rng.random(array.shape, np.float32) - 1))).astype(array.dtype))
        for name, array in weights.items()
    }
