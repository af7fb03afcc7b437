"""How far a tensor may lie from the reference's. The reference reads these too, to know when to look closer."""

from __future__ import annotations

import math

from suite.record import Comparison, Promise

EPSILON = {"fp64": 2.0**-52, "fp32": 2.0**-23, "fp16": 2.0**-10, "bf16": 2.0**-7}
FLOOR = {"fp64": 1e-10, "fp32": 1e-5, "fp16": 4e-3, "bf16": 3e-2}
"""Relative L2 error allowed where the reference repeats the run's own arithmetic."""
TWIN_MARGIN = 10
BLIND = 0.1
"""A limit this wide cannot vouch for a tensor."""
SMALLEST_FP16 = 2.0**-24
SMALL_LOSS = 0.1
"""A loss nearer to zero is a difference of larger terms, so its error is taken relative to this."""


def stored(precision: str) -> str:
    """The precision of weights and optimizer state: mixed precision keeps them in float32."""
    return "fp64" if precision == "fp64" else "fp32"


def error(comparison: Comparison) -> float:
    if comparison.distance == 0:
        return 0.0
    relative = comparison.distance / comparison.norm if comparison.norm else math.inf
    return math.inf if math.isnan(relative) else relative


def floor(comparison: Comparison, precision: str, promise: Promise) -> float:
    """The limit before any widening by the float64 twin."""
    if comparison.check == "update":
        return FLOOR[stored(precision)]
    if not 0 < comparison.norm < math.inf:
        return FLOOR[precision]
    cancellation = max(1.0, comparison.parts / comparison.norm)
    if comparison.check == "gradients" and promise.wire:
        underflow = 2 * SMALLEST_FP16 * math.sqrt(comparison.size) / comparison.norm
        return 2 * EPSILON[promise.wire] * cancellation + underflow
    epsilon = max(EPSILON[precision], EPSILON["fp32"] if promise.float32_scalars else 0)
    return max(FLOOR[precision], 4 * epsilon * cancellation)


def limit(comparison: Comparison, precision: str, promise: Promise) -> float:
    """The floor where the tensor meets it; else the floor widened by the reference's own rounding."""
    tight = floor(comparison, precision, promise)
    if error(comparison) <= tight or not 0 < comparison.norm < math.inf:
        return tight
    return tight + TWIN_MARGIN * comparison.twin / comparison.norm


def excess(comparison: Comparison, precision: str, promise: Promise) -> float:
    """The error as a multiple of its limit."""
    return error(comparison) / limit(comparison, precision, promise)


def is_noise(comparison: Comparison) -> bool:
    return comparison.noise is not None and comparison.distance <= comparison.noise
