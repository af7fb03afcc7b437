"""Every number of a run beside the baseline's, with its limit."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Literal

from suite.checks.drift import kinds
from suite.checks.drift.allowance import Allowance, excess
from suite.schema.record import Record, Summary, Trace

Aspect = Literal["number", "norm", "direction", "count", "gone", "new"]


@dataclass(frozen=True)
class Difference:
    kind: str
    name: str
    step: int
    aspect: Aspect
    now: float = 0.0
    then: float = 0.0
    """With `now`, the two numbers, norms or counts."""
    observed: float | None = None
    limit: float | None = None
    rank: int | None = None

    @property
    def excess(self) -> float:
        return excess(self.observed, self.limit)


def losses(new: Trace, old: Trace, allowance: Allowance) -> Iterator[Difference]:
    for rank in sorted(new.losses.keys() | old.losses.keys()):
        ours, theirs = new.losses.get(rank, []), old.losses.get(rank, [])
        if len(ours) != len(theirs):
            yield Difference("loss", "", 0, "count", len(ours), len(theirs), rank=rank)
        for step, (now, then, limit) in enumerate(zip(ours, theirs, allowance.losses(rank), strict=False)):
            yield Difference("loss", "", step, "number", now, then, abs(now - then), limit, rank)


def renamed(new: Trace, old: Trace) -> Trace:
    """The run's trace, with the baseline's labels for tensors that have another name and the same numbers."""

    def numbers(label: str, summaries: list[Summary]) -> str:
        return repr([kinds.split(label)[0], *(each[:4] for each in summaries)])

    summaries, arrived = dict(new.summaries), dict[str, list[str]]()
    for label, rows in new.summaries.items():
        if label not in old.summaries:
            arrived.setdefault(numbers(label, rows), []).append(label)
    for label, rows in old.summaries.items():
        if label not in summaries and (alike := arrived.get(numbers(label, rows))):
            summaries[label] = summaries.pop(alike.pop(0))
    return replace(new, summaries=summaries)


def presence(record: Record, new: Trace, old: Trace) -> Iterator[Difference]:
    """What one side has and the other lacks, at steps that both summarised."""
    steps = {each.step for summaries in new.summaries.values() for each in summaries}
    noise = {comparison.tensor for comparison in record.comparisons if comparison.noise is not None}
    for label, summaries in old.summaries.items():
        kind, name = kinds.split(label)
        if kind in kinds.BESIDE_TRAINING:  # it occurs at steps of its own
            ours = {each.step for each in new.summaries.get(label, [])}
            lost = [each.step for each in summaries if each.step not in ours and each.step <= max(steps, default=-1)]
        else:
            lost = [each.step for each in summaries if each.step in steps and label not in new.summaries]
        if lost and name not in noise:
            yield Difference(kind, name, lost[0], "gone")
    for label, summaries in new.summaries.items() if old.summaries and "buffer" not in old.unwatched else ():
        if label not in old.summaries and label.startswith("buffer ") and summaries:
            yield Difference(*kinds.split(label), summaries[0].step, "new")


def summaries(
    new: Trace, old: Trace, allowance: Allowance, coarsest: Mapping[tuple[str, int], float]
) -> Iterator[Difference]:
    """One for each tensor and step. `coarsest` is the least limit on a direction, where the baseline is packed."""
    for label, rows in old.summaries.items():
        kind, name = kinds.split(label)
        ours = {summary.step: summary for summary in new.summaries.get(label, [])}
        for then in rows:
            step = then.step
            if (now := ours.get(step)) is None or allowance.wanders(kind, name, step):
                continue
            turn = max(allowance.direction(kind, step), coarsest.get((kind, step), 0.0))
            yield _summary(kind, name, now, then, allowance.norm(kind, rows, step), turn)


def distance(now: Summary, then: Summary) -> float:
    """Between two tensors, relative to the larger one's norm, as estimated from their projections."""
    scale = max(abs(now.norm), abs(then.norm)) or 1.0
    return math.hypot(now.first - then.first, now.second - then.second) / math.sqrt(2) / scale


def _summary(kind: str, name: str, now: Summary, then: Summary, limit: float, turn: float) -> Difference:
    number = kinds.is_number(kind, now) and kinds.is_number(kind, then)
    ours, theirs = (kinds.value(kind, each) if number else each.norm for each in (now, then))
    sized = Difference(kind, name, then.step, "number" if number else "norm", ours, theirs, 0.0, limit)
    if repr(now[:4]) == repr(then[:4]):  # as text, since a logged NaN is no change from another
        return sized
    scale = max(abs(ours), abs(theirs)) or 1.0
    resized = abs(ours - theirs) / scale
    turned = distance(now, then)
    by_size, by_direction = (
        replace(sized, observed=resized),
        replace(sized, aspect="direction", observed=turned, limit=turn),
    )
    # A tensor that only grew has moved by about as much as it grew, and its norm says that better.
    only_resized = by_size.excess > 1 and not (by_direction.excess > 1 and turned > 3 * resized)
    return by_size if number or only_resized or by_size.excess >= by_direction.excess else by_direction
