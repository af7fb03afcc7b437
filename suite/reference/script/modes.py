"""Chooses how copies repeat a script's step: shard by shard or on the global batch, and under which layout."""

from __future__ import annotations

import contextlib
import math

from suite.reference.base import PASSES, Connections
from suite.reference.script import matching
from suite.reference.script.measuring import Measuring
from suite.reference.script.protocol import CannotRepeatError
from suite.reference.script.repetition import Outcome, RankSteps, Repetition
from suite.schema.record import Comparison, Effect, Note
from suite.trace.arrays import Named

GUESSED = (
    "the ranks name their weights otherwise than the script alone does, and matching them by shape and order "
    "does not give the run's loss. Give both the same names in state_dict"
)
FUSED = "{} may hold several weights in one, and no usual layout of them gives the run's loss"
ABOUT = 0.2
"""Tells a factor of two or more from one. What it selects is then held to the usual limits."""
Passes = tuple[list[Comparison], Outcome]


class Modes:
    def __init__(self, connections: Connections) -> None:
        self._connections, self._tolerance = connections, connections.tolerance
        self._ways: list[Measuring] = []
        """The ways of repeating a step that are still open, the likeliest first."""
        self._last: Named = {}

    def repeat(self, step: RankSteps) -> tuple[Measuring, Passes]:
        """The forward and backward passes, in the way that suits the run best. Raises CannotRepeatError."""
        found = self._best(step, self._ways) if self._ways else self._first_step(step)
        self._last = step.gradients
        return found

    def close(self) -> None:
        for way in self._ways:
            way.repetition.close()

    def _unverified(self, step: RankSteps, why: str, checks: tuple[str, ...]) -> None:
        self._connections.note(Note(Effect.UNVERIFIED, why, checks, step.now.step or 0))

    def _first_step(self, step: RankSteps) -> tuple[Measuring, Passes]:
        """Also settles the layout: the first under which a copy gives the run's loss, or else the only likely one."""
        layouts, likely = list(matching.layouts(step.now)), list[matching.Layout]()
        for layout in layouts:
            way, (comparisons, outcome) = self._under(layout, step)
            if self._tolerance.within_limits(each for each in comparisons if each.check == "loss"):
                return way, (comparisons, outcome)
            if matching.columns_agree(step.gradients, outcome.expected.gradients, set(layouts[-1])):
                likely.append(layout)
        if len(layouts) > 1:
            if len(likely) != 1:
                raise matching.UnmatchedError(FUSED.format(next(iter(layouts[-1]))))
            way, (comparisons, outcome) = self._under(likely[0], step)
        if way.repetition.matching.guessed and not self._tolerance.within_limits(comparisons):
            self._unverified(step, GUESSED, (*PASSES, "update"))
        return way, (comparisons, outcome)

    def _under(self, layout: matching.Layout, step: RankSteps) -> tuple[Measuring, Passes]:
        """The first step, by new copies."""
        self.close()
        self._ways = [
            Measuring(self._connections, Repetition(self._connections, whole, layout)) for whole in self._modes(step)
        ]
        way, (comparisons, outcome) = self._best(step, self._ways)
        if not (way.repetition.whole_batch and self._is_summed(step, outcome, layout)):
            return way, (comparisons, outcome)
        self.close()
        self._ways = [Measuring(self._connections, Repetition(self._connections, True, layout, summed=True))]
        return self._best(step, self._ways)

    def _is_summed(self, step: RankSteps, whole: Outcome, layout: matching.Layout) -> bool:
        """Whether the ranks' loss is one shard's worth of the whole batch's because the script's is too, when alone."""
        ran = [rank.loss for rank in step.now.ranks if rank.loss is not None]
        share = whole.expected.mean_loss / len(step.readers)
        if not (ran and math.isclose(sum(ran) / len(ran), share, rel_tol=ABOUT)):
            return False
        with contextlib.closing(Repetition(self._connections, False, layout)) as by_shard:
            return math.isclose(by_shard.repeat(step).expected.mean_loss, share, rel_tol=ABOUT)

    def _modes(self, step: RankSteps) -> list[bool]:
        """Whether to take the whole batch. A collective may shape the loss, or only gather it for a log: try both."""
        asked, scripts = self._connections.case.verify.reference, [rank.script for rank in step.now.ranks]
        if len(step.readers) == 1 or asked == "per_shard":
            return [False]
        if asked == "global_batch" or any(script.synchronised for script in scripts):
            return [True]
        return [True, False] if any(script.collective for script in scripts) else [False]

    def _best(self, step: RankSteps, ways: list[Measuring]) -> tuple[Measuring, Passes]:
        """Of several ways, those that the run meets stay open. If it meets none, the first speaks."""
        found: dict[Measuring, Passes] = {}
        for way in ways:
            with contextlib.suppress(CannotRepeatError) if way is not ways[-1] or found else contextlib.nullcontext():
                found[way] = way.passes(step, self._last)
        met = [way for way, (comparisons, _) in found.items() if self._tolerance.within_limits(comparisons)]
        if not met and ways[0] not in found:
            call = next(rank.script.collective for rank in step.now.ranks if rank.script.collective)
            self._unverified(step, f"the script calls {call}, and its batches cannot be joined into one", PASSES)
        self._ways = met or list(found)[:1]
        for way in set(ways) - set(self._ways):
            way.repetition.close()
        return self._ways[0], found[self._ways[0]]
