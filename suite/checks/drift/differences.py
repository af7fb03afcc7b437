"""Every number of a run beside the baseline's, and how far rounding alone may take it from there."""

from __future__ import annotations

import bisect
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Literal

from suite.checks import limits
from suite.checks.drift import bits, kinds
from suite.schema.evaluation import Printed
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


def printed(new: Trace, old: Trace, allowance: Allowance) -> Iterator[Difference]:
    """Results that went to a stream or to `logging`. To print one more, or fewer, or to other digits, is no change."""

    def gap(now: Printed, then: Printed) -> float:
        beyond = abs(now.value - then.value) - 0.500001 * (now.unit + then.unit)
        return max(beyond, 0.0) / (max(abs(now.value), abs(then.value)) or 1.0)

    def farthest(these: list[Printed], those: list[Printed]) -> tuple[float, Printed, Printed]:
        return max(min((gap(one, other), one, other) for other in those) for one in these)

    for step, name in dict.fromkeys(each[:2] for each in old.printed):
        ours, theirs = ([each for each in side.printed if each[:2] == (step, name)] for side in (new, old))
        if ours:
            moved, *pair = farthest(ours, theirs) if len(ours) <= len(theirs) else farthest(theirs, ours)
            now, then = pair if len(ours) <= len(theirs) else pair[::-1]
            limit = allowance.floor("metric", step)
            yield Difference("metric", name, step, "number", now.value, then.value, moved, limit)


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


MARGIN = 10
"""How many times farther than the baseline's perturbed run, or its repeats, a run may stray."""
GROWTH, WIDEST = 2, 0.05
"""With no perturbed run, as for a script: the floor doubles at each step, up to this."""


def onset(new: Trace, old: Trace) -> int:
    """The step from which training can have amplified a difference. One in a buffer alone does not feed back."""
    if (first := bits.first_difference(new, old) if bits.comparable(new, old) else 0) is None:
        return len(old.digests)
    same: defaultdict[int, list[bool]] = defaultdict(list)
    for label, summaries in old.summaries.items():
        if kinds.split(label)[0] in ("gradient", "update"):
            ours = {each.step: each.norm for each in new.summaries.get(label, [])}
            for each in summaries:
                same[each.step].append(ours.get(each.step) == each.norm)
    return max([first, *(step + 1 for step in itertools.takewhile(lambda step: all(same[step]), sorted(same)))])


class Allowance:
    """Differences grow with the steps since their onset, and not with the steps since training began."""

    def __init__(self, old: Trace, precision: str, onset: int = 0) -> None:
        self._old, self._precision, self._onset = old, precision, onset
        self._widest: defaultdict[str, dict[int, float]] = defaultdict(dict)
        for label, summaries in old.summaries.items():
            by_step = self._widest[kinds.split(label)[0]]
            for each in summaries:
                by_step[each.step] = max(by_step.get(each.step, 0.0), each.envelope)

    def floor(self, kind: str, step: int) -> float:
        """The relative distance allowed before any envelope is added."""
        if kind == kinds.RATE:
            return limits.FLOOR["fp32"]
        floor = limits.FLOOR[self._precision]
        if not self._old.loss_envelope or kind in kinds.BESIDE_TRAINING:
            floor = max(floor, min(WIDEST, floor * GROWTH ** min(self._age(step), 64)))
        # A move is the difference of two rounded weights, so it is far less exact than they are.
        return floor * (10 if kind == "update" else 1)

    def losses(self, rank: int) -> list[float]:
        """How far a rank's loss may lie from the baseline's at each step."""
        widest = list(itertools.accumulate(self._old.loss_envelope, max)) or [0.0]
        return [
            self.floor("loss", step) * max(abs(loss), limits.SMALL_LOSS)
            + MARGIN * widest[min(self._age(step), len(widest) - 1)]
            for step, loss in enumerate(self._old.losses.get(rank, []))
        ]

    def norm(self, kind: str, summaries: list[Summary], step: int) -> float:
        """A norm is held to its own tensor's envelope."""
        return self.floor(kind, step) + self._strayed({each.step: each.envelope for each in summaries}, step)

    def direction(self, kind: str, step: int) -> float:
        """A direction is held to the widest envelope among tensors of its kind.

        Under Adam, one element near zero can turn a small tensor's update, which a single perturbed run rarely shows.
        """
        return self.floor(kind, step) + self._strayed(self._widest[kind], step)

    def wanders(self, kind: str, name: str, step: int) -> bool:
        """Whether it is a running mean that no limit can be set for. Its variance is still compared.

        The gradient of a bias before a batch norm is only rounding, and Adam takes full steps on it. The running mean
        follows that bias, and only a perturbed run shows how far.
        """
        return kind == "buffer" and name.endswith("_mean") and not self._old.loss_envelope and step > self._onset

    def _age(self, step: int) -> int:
        return max(0, step - self._onset)

    def _strayed(self, envelopes: dict[int, float], step: int) -> float:
        """Not every step is summarised, so an age between two takes the later one's envelope."""
        steps = sorted(envelopes)
        reached = steps[: bisect.bisect_left(steps, self._age(step)) + 1]
        return MARGIN * max((envelopes[each] for each in reached), default=0.0)


def excess(observed: float | None, limit: float | None) -> float:
    """As a multiple of the limit. What could not be measured is beyond any."""
    return math.inf if observed is None or not limit or math.isnan(observed) else observed / limit
