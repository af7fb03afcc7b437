"""How far rounding alone may take a run from its baseline."""

from __future__ import annotations

import bisect
import itertools
import math
from collections import defaultdict

from suite.checks import limits
from suite.checks.drift import bits, kinds
from suite.schema.record import Summary, Trace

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
