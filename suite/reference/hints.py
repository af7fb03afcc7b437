"""What a wrong tensor's numbers suggest. A hint is a question, and never changes a verdict."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np

from suite.trace import count_sketch
from suite.trace.arrays import Array, distance, dot, norm
from suite.trace.count_sketch import CountSketch, alike

CLOSE = 1e-4


def _close(run: Array, other: Array, within: float = CLOSE) -> bool:
    return distance(run, other) <= within * norm(run)


def _multiple(run: Array, expected: Array, within: float) -> float | None:
    """The factor by which `run` is a multiple of `expected`, if it is one."""
    run, expected = alike(run, expected)
    if not (square := dot(expected, expected)):
        return None
    factor = dot(run, expected) / square
    return factor if _close(run, expected * factor, min(within, abs(factor - 1) / 10)) else None


def _times(factor: float) -> str:
    digits = max(2, 1 - math.floor(math.log10(abs(factor - 1))))
    return f"{factor:.{digits}f} times the reference"


def values(run: float, expected: float) -> str:
    return f"is {run:.8g}, and the reference's {expected:.8g}"


def _lone_element(run: Array, expected: Array, size: int | None) -> str | None:
    """`size` is the whole tensor's, if it is known."""
    if isinstance(run, CountSketch):
        position = count_sketch.lone_element(run - expected)
        known = size is not None and size <= math.prod(count_sketch.WIDTHS)
        return None if position is None else f"element {position}" if known else "one element"
    differing = np.flatnonzero(~np.isclose(run.reshape(-1), expected.reshape(-1), rtol=1e-5, atol=0))
    return f"element {differing[0]}" if len(differing) == 1 and run.size > 16 else None


def general(run: Array, expected: Array) -> str:
    size, (run, expected) = None if isinstance(run, CountSketch) else run.size, alike(run, expected)
    if run.size != expected.size:
        return f"has shape {list(run.shape)}, and the reference's {list(expected.shape)}"
    if not np.isfinite(run).all():
        return "holds NaN or infinity"
    if run.size == 1:
        return values(run.item(), expected.item())
    if not run.any():
        return "is zero"
    if element := _lone_element(run, expected, size):
        return f"differs in {element} alone: corrupted memory?"
    factor = _multiple(run, expected, 1e-2)
    return f"is {_times(factor)}" if factor else ""


def gradient(run: Array, expected: Array, groups: int, own: Mapping[int, Array], last: Array | None = None) -> str:
    """`own` holds each rank's gradient from before the exchange, and `last` the run's at the step before.

    Any of them may be a sketch.
    """
    if len({each.size for each in alike(run, expected)}) > 1 or not np.isfinite(run).all():
        return general(run, expected)
    if not run.any():
        return "is zero or absent: detached from the loss, or cleared too early?"
    for rank, alone in own.items():
        if _close(run, alone):
            return f"equals rank {rank}'s own gradient: left out of the reduction?"
        if _close(run, alone / groups):
            return f"equals rank {rank}'s own share of the mean: scaled, but left out of the reduction?"
    if last is not None and len({each.shape for each in alike(last, expected)}) == 1 and not _close(run, expected):
        if _close(run, np.add(*alike(expected, last))):
            return "equals the reference's plus the last step's: not cleared?"
        if _close(run, last):
            return "equals the last step's: a stale buffer?"
    factor = _multiple(run, expected, 1e-2)
    if factor and groups > 1 and math.isclose(factor, groups, rel_tol=1e-3):
        return f"is exactly {factor:.2f} times the reference, the world size: summed, not averaged?"
    if factor and groups > 1 and math.isclose(factor, 1 / groups, rel_tol=1e-3):
        return f"is exactly {factor:.2f} times the reference, one over the world size: averaged twice?"
    if run.dtype == np.float32 and run.size > 4 and _close(run, expected, 1e-2):
        if not (np.ascontiguousarray(run).view(np.uint32) & 0xFFFF).any():
            return "holds only bfloat16 values: rounded on the way?"
        if np.array_equal(run, run.astype(np.float16)):
            return "holds only float16 values: rounded on the way?"
    return general(run, expected)


def update(run: Array, expected: Array) -> str:
    if run.size == expected.size and not run.any():
        return "is zero: was the update skipped?"
    hint = general(run, expected)
    return f"{hint}: another learning rate, or another clipping norm?" if "times" in hint else hint
