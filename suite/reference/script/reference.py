"""Judges nothing, and measures a script's every step against copies of the script itself."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from suite.reference.base import PASSES, Connections
from suite.reference.script import exchange, matching, recordings
from suite.reference.script.modes import Modes
from suite.reference.script.protocol import CannotRepeatError
from suite.reference.script.remarks import Remarks
from suite.reference.script.repetition import Outcome, RankSteps
from suite.schema.messages import Compared
from suite.schema.record import Comparison, Effect, Note
from suite.trace.arrays import summarised
from suite.trace.steps import Snapshot

AFTERWARDS = " after the last step"
ALTERED = (
    "between its loader and its model, the script changes each batch by its rank or by a random generator of its own, "
    "which a copy that runs alone cannot follow. Do that in the data set or the collate function"
)
DREW = "the model draws random numbers that a copy of the script cannot be given"


class ScriptReference:
    def __init__(self, connections: Connections) -> None:
        self._connections, self._tolerance, self._remarks = connections, connections.tolerance, Remarks()
        self._modes, self._gave_up = Modes(connections), False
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
                    self._modes.close()
        finally:
            self._modes.close()

    def _note(self, effect: Effect, text: str, checks: tuple[str, ...] = ()) -> None:
        if (note := Note(effect, text, checks, self._now)) not in self._noted:
            self._noted.add(note)
            self._connections.note(note)

    def _step(self, step: RankSteps, summarise: bool) -> Compared:
        now, tolerance, comparisons = step.now, self._tolerance, list[Comparison]()
        self._now = now.step or 0
        if not self._gave_up:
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
        summaries = exchange.summaries(now, step.gradients, small) if summarise and not now.ranks[0].overflow else {}
        observed = {label: value for label, value in _observed(now).items() if not _follows(label, small)}
        return Compared(now.step, [*reduction, *comparisons], summaries | observed, now.received)

    def _give_up(self, step: RankSteps, error: CannotRepeatError) -> None:
        self._modes.close()
        self._gave_up, checks = True, PASSES if step.is_written_down else (*PASSES, "update")
        if isinstance(error, matching.CutByHandError):
            self._note(Effect.UNVERIFIED, str(error), ("replicas", "data", "reduction"))
        self._note(Effect.UNVERIFIED, str(error), checks)

    def _repeated(self, step: RankSteps) -> list[Comparison]:
        way, (comparisons, outcome) = self._modes.repeat(step)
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


def _observed(now: Snapshot) -> dict[str, tuple[float, ...]]:
    """Each label from the first rank that has it."""
    return {label: value for rank in reversed(now.ranks) for label, value in rank.script.observed.items()}


def _follows(label: str, small: set[str]) -> bool:
    """An average of a weight that only rounding moves would make any change look large."""
    return label.startswith("extra ") and any(label.endswith(f".{name}") for name in small)
