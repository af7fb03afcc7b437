"""Within the first layer that differs, the first operator that does, from both versions' recordings of one step."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, replace
from difflib import SequenceMatcher

from suite.checks.first_layer.gaps import Pair, differs
from suite.checks.limits import JUMP
from suite.trace.activations import Operator, Recording
from suite.trace.site import Site

MASKING = "full", "full_like", "full_", "assign_value_", "where", "masked_fill", "triu", "tril"
"""They bring in minus infinity on purpose."""


@dataclass(frozen=True)
class Suspect:
    rank: int
    operator: Operator
    error: float
    """Infinite where the calls part."""
    how: str

    @property
    def when(self) -> tuple[bool, int]:
        operator = self.operator
        return operator.backward, -operator.number if operator.backward else operator.number

    def named_in(self, site: Site) -> Site:
        operator = self.operator
        shapes = [list(shape) for shape in operator.shapes]
        given = f" of {', '.join(map(str, shapes))}" if shapes else ""
        at = f" at {operator.called}" if operator.called else ""
        evidence = f"{operator.name}{given}{at}{', in its backward pass' * operator.backward}: {self.how}."
        return replace(
            site,
            operator=operator.name,
            operator_shapes=shapes,
            operator_called=str(operator.called or ""),
            operator_evidence=evidence,
        )


def first_that_differs(pairs: list[Pair], layer: str | None, site: Site, floor: float) -> Suspect | None:
    """A small fault may pass the limit only layers later. Within its own, it still stands out from all before it."""
    by_rank = [_compared(pair, layer, site, floor) for pair in pairs]
    worst = max((each.error for own in by_rank for each in own), default=0.0)
    firsts = (next((each for each in own if each.error > min(floor, worst / JUMP)), None) for own in by_rank)
    return min(filter(None, firsts), key=lambda each: each.when, default=None)


def first_non_finite(pairs: list[Pair], layer: str | None, site: Site) -> Suspect | None:
    """One that works in place has overwritten its input, so it is known only as the first with such an output."""
    found = [(pair.rank, each) for pair in pairs for each in _within(pair.ours, layer, site)]
    strange = [(r, each) for r, each in found if each.name not in MASKING and any(v.non_finite for v in each.values)]
    rank, first = min(strange, key=lambda each: not each[1].spoils, default=(0, None))
    return first and Suspect(rank, first, math.inf, f"it is the first to give NaN or infinity, on rank {rank}")


def _in_order(operators: list[Operator]) -> list[Operator]:
    """Which of two branches gets its gradient first is Paddle's choice, so gradients go by the forward pass's order."""
    runs = itertools.groupby(operators, lambda each: each.slot is None)
    return [
        each for called, run in runs for each in (run if called else sorted(run, key=lambda op: (-op.number, op.slot)))
    ]


def _within(recording: Recording, layer: str | None, site: Site) -> list[Operator]:
    every = _in_order(recording.operators)
    match site.phase:
        case "forward":
            return [each for each in every if each.layer == layer and not each.backward]
        case "backward":  # a PyLayer's own backward pass runs outside every layer
            return [each for each in every if each.layer in (layer, None) and each.backward]
        case "data":
            return list(itertools.takewhile(lambda each: each.layer is None, every))
    return [each for each in every if each.layer is None]


def _compared(pair: Pair, layer: str | None, site: Site, floor: float) -> list[Suspect]:
    ours, theirs = _within(pair.ours, layer, site), _within(pair.theirs, layer, site)
    one, another = ([(each.name, each.backward, each.slot) for each in side] for side in (ours, theirs))
    found = []
    for tag, start, stop, other_start, other_stop in SequenceMatcher(None, one, another, False).get_opcodes():
        own, other = ours[start:stop], theirs[other_start:other_stop]
        if tag == "equal":
            found += [_measured(pair, *both) for both in zip(own, other, strict=True)]
        elif stop == len(ours) and not pair.complete:
            break
        # Other calls that come to the same, such as a reshape for a flatten, are no cause.
        elif not (stop and other_stop) or _measured(pair, ours[stop - 1], theirs[other_stop - 1]).error > floor:
            found.append(_parting(pair, own, other, ours[start - 1] if start else None))
    return found


def _measured(pair: Pair, ours: Operator, theirs: Operator) -> Suspect:
    factor = pair.factor if ours.backward else 1.0
    errors = (pair.apart(one * factor, other) or 0.0 for one, other in zip(ours.values, theirs.values, strict=False))
    error, what = max(errors), "its output" if ours.slot is None else f"the gradient of its input {ours.slot}"
    return Suspect(pair.rank, ours, error, f"{what} {differs(error)} on rank {pair.rank}")


def _parting(pair: Pair, own: list[Operator], other: list[Operator], before: Operator | None) -> Suspect:
    """Where only the other version makes a call, ours is the one that comes in its place."""
    if not other:
        return Suspect(pair.rank, own[0], math.inf, "the other version makes no such call here")
    if not own and other[0].slot is not None:
        return Suspect(pair.rank, other[0], math.inf, f"it no longer passes a gradient to its input {other[0].slot}")
    later = (each for each in pair.ours.operators if each.number > before.number) if before else pair.ours.operators
    in_place = own[0] if own else next((each for each in later if before or each.layer == other[0].layer), other[0])
    return Suspect(pair.rank, in_place, math.inf, f"the other version calls {other[0].name} here, at {other[0].called}")
