"""Judges nothing, and measures a script's every step against copies of the script itself."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable, Iterator

from suite.reference.base import Connections
from suite.reference.script import exchange, matching, recordings
from suite.reference.script.measuring import Measuring
from suite.reference.script.protocol import CannotRepeatError
from suite.reference.script.remarks import Remarks
from suite.reference.script.repetition import Outcome, RankSteps, Repetition
from suite.schema.messages import Compared
from suite.schema.record import Comparison, Effect, Note
from suite.trace.arrays import Named, summarised
from suite.trace.steps import Snapshot

PASSES = "loss", "gradients", "buffers"
AFTERWARDS = " after the last step"
ALTERED = (
    "between its loader and its model, the script changes each batch by its rank or by a random generator of its own, "
    "which a copy that runs alone cannot follow. Do that in the data set or the collate function"
)
DREW = "the model draws random numbers that a copy of the script cannot be given"
GUESSED = (
    "the ranks name their weights otherwise than the script alone does, and matching them by shape and order "
    "does not give the run's loss. Give both the same names in state_dict"
)
FUSED = "{} may hold several weights in one, and no usual layout of them gives the run's loss"
ABOUT = 0.2
"""Tells a factor of two or more from one. What it selects is then held to the usual limits."""
Passes = tuple[list[Comparison], Outcome]


class ScriptReference:
    def __init__(self, connections: Connections) -> None:
        self._connections, self._tolerance, self._remarks = connections, connections.tolerance, Remarks()
        self._ways: list[Measuring] | None = None
        """The ways of repeating a step that are still open, the likeliest first."""
        self._last: Named = {}
        self._noted: set[Note] = set()
        self._now = 0

    def compare(self, trace: Iterable[Snapshot]) -> Iterator[Compared]:
        last = self._connections.case.verified_steps - 1
        try:
            for now in trace:
                if now.step is None:
                    yield Compared(None, [], {label + AFTERWARDS: value for label, value in _observed(now).items()})
                else:
                    yield self._step(RankSteps(now), summarised(now.step, last))
                if now.step == last:
                    self._close()
        finally:
            self._close()

    def _close(self) -> None:
        for way in self._ways or ():
            way.repetition.close()

    def _note(self, effect: Effect, text: str, checks: tuple[str, ...] = ()) -> None:
        if (note := Note(effect, text, checks, self._now)) not in self._noted:
            self._noted.add(note)
            self._connections.note(note)

    def _step(self, step: RankSteps, summarise: bool) -> Compared:
        now, tolerance, comparisons = step.now, self._tolerance, list[Comparison]()
        self._now = now.step or 0
        if self._ways != []:
            try:
                comparisons = self._repeated(step)
            except CannotRepeatError as error:
                self._give_up(step, error)
        for remark in self._remarks.on_samples(step):
            self._note(Effect.REMARK, remark)
        small = exchange.quiet(step.gradients, tolerance)
        reduction = list(exchange.reduction(now, small, tolerance))
        verified = [each for each in comparisons if each.check == "gradients"]
        if verified and tolerance.within_limits(verified) and not tolerance.within_limits(reduction):
            summed = list(exchange.reduction(now, small, tolerance, summed=True))  # of losses that were divided first
            reduction = summed if tolerance.within_limits(summed) else reduction
        if not any(each.check == "update" for each in comparisons):
            comparisons += exchange.updates(now)
        self._last = step.gradients
        summaries = exchange.summaries(now, step.gradients, small) if summarise and not now.ranks[0].overflow else {}
        observed = {label: value for label, value in _observed(now).items() if not _follows(label, small)}
        return Compared(now.step, [*reduction, *comparisons], summaries | observed, now.received)

    def _give_up(self, step: RankSteps, error: CannotRepeatError) -> None:
        self._close()
        self._ways, checks = [], PASSES if step.is_written_down else (*PASSES, "update")
        if isinstance(error, matching.CutByHandError):
            self._note(Effect.UNVERIFIED, str(error), ("replicas", "data", "reduction"))
        self._note(Effect.UNVERIFIED, str(error), checks)

    def _repeated(self, step: RankSteps) -> list[Comparison]:
        way, (comparisons, outcome) = self._first_step(step) if self._ways is None else self._best(step, self._ways)
        if not self._tolerance.within_limits(comparisons):
            self._explain(outcome)
        if self._connections.sublayers:
            loss_agrees = self._tolerance.within_limits(each for each in comparisons if each.check == "loss")
            for recording in recordings.of_copies(step, outcome, way.repetition.matching, loss_agrees):
                self._connections.sublayers.send(recording)
        if any(copy.rounds > 1 for copy in outcome.copies):
            self._note(
                Effect.NOT_APPLICABLE, "alone, the script accumulates more batches, and each moves them", ("buffers",)
            )
        if way.repetition.whole_batch and outcome.copies[0].buffers:
            self._note(
                Effect.NOT_APPLICABLE,
                "they are each shard's own, and the script was repeated on all at once",
                ("buffers",),
            )
        for remark in self._remarks.on_rates(step, outcome.copies[0]):
            self._note(Effect.REMARK, remark)
        return comparisons if step.is_written_down else [*comparisons, *way.update(step, outcome)]

    def _explain(self, outcome: Outcome) -> None:
        """A difference that the copies' own limits may have caused is no regression."""
        for copy in outcome.copies:
            for note in copy.notes:
                self._note(note.effect, note.text, note.checks)
            if why := ALTERED if copy.altered else DREW if copy.drew else copy.doubt:
                self._note(Effect.UNVERIFIED, why, PASSES)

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
            self._note(Effect.UNVERIFIED, GUESSED, (*PASSES, "update"))
        return way, (comparisons, outcome)

    def _under(self, layout: matching.Layout, step: RankSteps) -> tuple[Measuring, Passes]:
        """The first step, by new copies."""
        self._close()
        self._ways = [
            Measuring(self._connections, Repetition(self._connections, whole, layout)) for whole in self._modes(step)
        ]
        way, (comparisons, outcome) = self._best(step, self._ways)
        if not (way.repetition.whole_batch and self._is_summed(step, outcome, layout)):
            return way, (comparisons, outcome)
        self._close()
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
            self._note(Effect.UNVERIFIED, f"the script calls {call}, and its batches cannot be joined into one", PASSES)
        self._ways = met or list(found)[:1]
        for way in set(ways) - set(self._ways):
            way.repetition.close()
        return self._ways[0], found[self._ways[0]]


def _observed(now: Snapshot) -> dict[str, tuple[float, ...]]:
    """Each label from the first rank that has it."""
    return {label: value for rank in reversed(now.ranks) for label, value in rank.script.observed.items()}


def _follows(label: str, small: set[str]) -> bool:
    """An average of a weight that only rounding moves would make any change look large."""
    return label.startswith("extra ") and any(label.endswith(f".{name}") for name in small)
