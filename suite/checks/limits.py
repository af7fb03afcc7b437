"""How far a tensor may lie from the reference's. Every limit on a comparison is here."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

from suite.schema.record import Arithmetic, Comparison, Record
from suite.trace.formats import EPSILON, HALF, SMALLEST_FP16, stored
from suite.trace.kinds import Kind

FLOOR = {"fp64": 1e-10, "fp32": 1e-5, "fp16": 4e-3, "bf16": 3e-2}
"""Relative L2 error allowed where the reference repeats the run's own arithmetic."""
ROUNDING_MARGIN = 10
"""How many times the reference's own rounding a tensor gets on top, where it cannot repeat that arithmetic."""
HALF_MARGIN = 4
"""The same for a pass in half precision, where every number is rounded, so that the total varies little."""
DOUBTFUL = 1e-3
"""A case that needs a limit widened beyond this is repeated in float64."""
BLIND = 0.1
"""A limit this wide cannot vouch for a tensor."""
SMALL_LOSS = 0.1
"""A loss nearer to zero is a difference of larger terms, so its error is taken relative to this."""
NOISE_ULPS = 1000
"""A gradient below this many epsilons of the step's largest one may be nothing but rounding."""
LARGEST_KINK, LARGEST_HALF_KINK = 0.3, 0.9
"""No ReLU that tips the other way explains a larger error. In half precision, many tip at once."""
JUMP = 3
"""A layer is blamed only if the error grows this many times at once. Rounding gathers more slowly."""
SMALLEST_SHARE = 0.01
"""A difference in the backward pass is taken to explain a failure only if it is this share of it."""


def _scale(comparison: Comparison) -> float:
    return max(comparison.norm, SMALL_LOSS) if comparison.check == "loss" else comparison.norm


def error(comparison: Comparison) -> float:
    return comparison.relative_to(_scale(comparison))


def is_noise(comparison: Comparison) -> bool:
    return comparison.noise is not None and comparison.distance <= comparison.noise


@dataclass(frozen=True)
class Tolerance:
    """The limits of one case. The reference is handed one, to ask whether a step needs a closer look."""

    precision: str
    arithmetic: Arithmetic

    @classmethod
    def of(cls, record: Record) -> Tolerance:
        return cls(record.case.precision, record.setup.arithmetic)

    def floor(self, comparison: Comparison) -> float:
        """The limit before any widening by the reference's own rounding."""
        precision, scale = comparison.precision or self.precision, _scale(comparison)
        if comparison.check == "update":
            return FLOOR[precision if comparison.kind == Kind.CLIPPED_GRADIENT.value else stored(precision)]
        if not 0 < scale < math.inf:
            return FLOOR[precision]
        cancellation = max(1.0, comparison.parts / scale)
        if comparison.check == "gradients" and (wire := comparison.wire or self.arithmetic.wire):
            return 2 * EPSILON[wire] * cancellation + 2 * SMALLEST_FP16 * math.sqrt(comparison.size) / scale
        epsilon = max(EPSILON[stored(precision)], EPSILON["fp32"] if self.arithmetic.float32_scalars else 0)
        return max(FLOOR[precision], 4 * epsilon * cancellation)

    def limit(self, comparison: Comparison) -> float:
        """The floor where the tensor meets it; else the floor widened by the reference's own rounding."""
        tight, scale = self.floor(comparison), _scale(comparison)
        if error(comparison) <= tight or not 0 < scale < math.inf:
            return tight
        precision = comparison.precision or self.precision
        if precision not in HALF or comparison.check == "update":
            return tight + ROUNDING_MARGIN * comparison.rounding / scale
        # Terms that cancel were each rounded to half precision, and float16 loses elements near zero.
        cancelled = EPSILON[precision] * comparison.parts / scale
        underflow = SMALLEST_FP16 * math.sqrt(comparison.size) if precision == "fp16" else 0.0
        return max(tight, cancelled) + (underflow + HALF_MARGIN * comparison.rounding) / scale

    def over_wire(self, comparisons: list[Comparison], wire: str) -> list[Comparison]:
        """For a script that exchanges in float16, which loses all of a gradient that is nothing but rounding."""
        least = self.noise_beside(max((each.norm for each in comparisons if each.check == "gradients"), default=0.0))

        def sent(each: Comparison) -> Comparison:
            lost = 2 * SMALLEST_FP16 * math.sqrt(each.size) if each.norm <= least else None
            return replace(each, wire=wire, noise=each.noise or lost)

        return [sent(each) if each.check == "gradients" else each for each in comparisons]

    def is_doubtful(self, comparison: Comparison) -> bool:
        """Whether rounding has widened its limit so far that a real fault could hide in it."""
        if is_noise(comparison) or comparison.check not in ("loss", "gradients", "buffers"):
            return False
        return self.limit(comparison) >= BLIND or self.limit(comparison) > max(self.floor(comparison), DOUBTFUL)

    def excess(self, comparison: Comparison) -> float:
        """The error as a multiple of its limit."""
        return error(comparison) / self.limit(comparison)

    def within_floors(self, comparisons: Iterable[Comparison]) -> bool:
        return all(is_noise(each) or error(each) <= self.floor(each) for each in comparisons)

    def within_limits(self, comparisons: Iterable[Comparison]) -> bool:
        return all(is_noise(each) or self.excess(each) <= 1 for each in comparisons)

    def may_be_a_kink(self, comparisons: Iterable[Comparison]) -> bool:
        largest = LARGEST_HALF_KINK if self.precision in HALF else LARGEST_KINK
        return all(is_noise(each) or error(each) < largest or self.excess(each) <= 1 for each in comparisons)

    def noise_beside(self, largest: float) -> float:
        """What rounding may leave in a gradient that should be zero, beside the step's largest."""
        return NOISE_ULPS * EPSILON[stored(self.precision)] * largest

    def may_be_half_noise(self, size: float, largest: float) -> bool:
        """Whether a gradient of this norm may be nothing but the rounding of half precision."""
        return self.precision in HALF and size <= ROUNDING_MARGIN * EPSILON[self.precision] * largest

    def noise_of_sum(self, parts: float) -> float:
        """What it may leave in a sum that should be zero, of terms whose norms add up to `parts`."""
        return 4 * EPSILON[stored(self.precision)] * parts

    def noise_from(self, rounding: float) -> float:
        """The same, for a gradient that is seen to consist of this much rounding and nothing else."""
        return ROUNDING_MARGIN * rounding
