"""The gap at which a difference begins, among gaps that rounding, and slices, leave on a healthy run too."""

from __future__ import annotations

from suite.checks.first_layer.gaps import Gap
from suite.checks.limits import BLIND, JUMP, ROUNDING_MARGIN


def first(gaps: list[Gap], limit: float, backward_limit: float) -> Gap | None:
    """The steepest rise on the way to the first gap that is past its limit.

    A small fault may pass the limit only some layers later. Rounding that gathers layer by layer has no such rise.
    """
    worst, steepest, found = limit / ROUNDING_MARGIN, 0.0, None
    for gap in sorted(gaps, key=lambda gap: (gap.when, gap.pair.rank)):
        if gap.error / worst > steepest:
            steepest, found = gap.error / worst, gap
        if gap.error > (backward_limit if gap.backward else limit) and steepest >= JUMP:
            return found
        worst = max(worst, gap.error)
    return None


def without_partial_sums(gaps: list[Gap], limit: float) -> list[Gap]:
    """A rank may hold one term of a sum, or its own arrangement of a tensor, until a layer round it puts that right."""
    errors: dict[tuple[int, int, str], float] = {(gap.pair.rank, gap.number, gap.what): gap.error for gap in gaps}

    def put_right(gap: Gap) -> bool:
        end, number = "input's gradient" if gap.backward else "output", gap.call.parent
        while number is not None and errors.get((gap.pair.rank, number, end), BLIND) > limit:
            number = gap.pair.ours.calls[number].parent
        return number is not None

    return [gap for gap in gaps if gap.error < BLIND or not put_right(gap)]
