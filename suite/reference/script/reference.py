"""The back end for a script: its every step is measured against copies of the script itself."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from suite.reference import compare, hints
from suite.reference.base import PASSES, Connections
from suite.reference.loop import Reference
from suite.reference.script import evaluations, recordings, static, updates
from suite.reference.script.matching import CutByHandError, Matching
from suite.reference.script.modes import Modes, doubts
from suite.reference.script.protocol import CannotRepeatError, Repeated
from suite.reference.script.remarks import Remarks
from suite.reference.script.repetition import RankSteps
from suite.schema.messages import Compared
from suite.schema.record import AFTERWARDS, Comparison, Effect, Note
from suite.trace import count_sketch
from suite.trace.arrays import Sketches, differences, norm, sketches
from suite.trace.kinds import Key, Kind
from suite.trace.steps import Snapshot

SUMMED = "the ranks sum their gradients, which is right only if the loss was divided first, and no copy shows that"
UNMATCHED = "alone, the script has none of its ranks' buffers. Give them the same names and shapes there"
EACH_SHARDS = "they are each shard's own, and the script was repeated on all at once"


class ScriptReference(Reference):
    def __init__(self, connections: Connections) -> None:
        super().__init__(connections)
        self._modes, self._remarks = Modes(connections), Remarks()
        self._gave_up: Note | None = None
        self._run = RankSteps(Snapshot([], {}))
        self._updater: tuple[Repeated, Matching] | None = None
        """The copy that has taken the open step's update."""
        self._followed: list[Comparison] = []
        """The open step's update, if all of it could be written down."""
        self._copies: list[Repeated] = []
        self._last, self._precision = 0, "fp32"
        """Of the last step that was compared."""
        self._gathers = False
        self._quiet: set[str] = set()
        """The open step's gradients that may be only rounding, as for a bias before a norm."""

    def _note(self, effect: Effect, text: str, checks: tuple[str, ...] = ()) -> None:
        self._connections.note(Note(effect, text, checks, self._run.now.step or 0))

    def begin(self, now: Snapshot) -> None:
        self._run, self._updater, self._copies = RankSteps(now), None, []
        self._followed = updates.by_recipes(now, self._connections.alive) if self._run.is_written_down else []
        norms = {name: norm(gradient) for name, gradient in self._run.gradients.items()}
        bound = self._tolerance.noise_beside(max(norms.values(), default=0.0))
        self._quiet = {name for name, size in norms.items() if size <= bound}

    def close(self) -> None:
        self._modes.close()

    def passes(self, now: Snapshot) -> tuple[list[Comparison], list[Note]]:
        found: tuple[list[Comparison], list[Note]] = [], []
        try:
            found = found if self._gave_up else self._repeated(self._run)
        except CannotRepeatError as error:
            self._give_up(error)
        for remark in *self._remarks.on_samples(self._run), *static.remarks(now):
            self._note(Effect.REMARK, remark)
        self._precision = now.ranks[0].script.precision or self._precision
        self._gathers |= not now.step and now.ranks[0].script.collective.startswith("all_gather at")
        self._tell_evaluation(now, self._copies)
        self._last = now.step or 0
        return found

    def _tell_evaluation(self, now: Snapshot, copies: list[Repeated]) -> None:
        alone = [each.evaluated for each in copies]
        if found := evaluations.measured(now, alone, self._last, self._precision, self._gathers):
            self._connections.evaluated(found)

    def _give_up(self, error: CannotRepeatError) -> None:
        self.close()
        checks = tuple(check for check in PASSES if check != "buffers" or self._run.buffers)
        checks += ("replicas", "data", "reduction") if isinstance(error, CutByHandError) else ()
        self._gave_up = Note(Effect.UNVERIFIED, str(error), checks, self._run.now.step or 0, error.log, error.cause)
        self._connections.note(self._gave_up)

    def _repeated(self, step: RankSteps) -> tuple[list[Comparison], list[Note]]:
        way, (comparisons, outcome) = self._modes.repeat(step)
        self._copies = outcome.copies
        first, matching = outcome.copies[0], way.repetition.matching
        elsewhere = any(first.counters.get(name, n) != n for name, n in step.readers[0].script.counters.items())
        if elsewhere and not self._tolerance.within_limits(comparisons):
            raise CannotRepeatError("alone, the script's epochs have another length, and its step depends on them")
        self._updater = None if step.is_written_down else (first, matching)
        if self._connections.sublayers:
            loss_agrees = self._tolerance.within_limits(each for each in comparisons if each.check == "loss")
            for recording in recordings.of_copies(step, outcome, matching, loss_agrees):
                self._connections.sublayers.send(recording)
        if self._run.buffers and not any(each.check == "buffers" for each in comparisons):
            own = way.repetition.whole_batch and first.buffers
            self._note(*((Effect.NOT_APPLICABLE, EACH_SHARDS) if own else (Effect.UNVERIFIED, UNMATCHED)), ("buffers",))
        for remark in self._remarks.on_rates(step, first):
            self._note(Effect.REMARK, remark)
        return comparisons, doubts(step, outcome)

    def exchange(self, now: Snapshot, passes: list[Comparison]) -> list[Comparison]:
        """Gradients that are right may be a sum, of losses that were divided first."""
        mean, right = list(self._reduction(now, len(now.ranks))), self._tolerance.within_limits
        verified = [each for each in passes if each.check == "gradients"]
        if right(mean) or not right(summed := list(self._reduction(now, 1))):
            return mean
        if not verified:
            self._note(Effect.UNVERIFIED, SUMMED, ("reduction",))
        return summed if verified and right(verified) else mean

    def _reduction(self, now: Snapshot, divisor: int) -> Iterator[Comparison]:
        """Each gradient after the exchange, against the sum of the ranks' own over `divisor`."""
        size = len(now.ranks)
        held = [now.of_rank(rank).named(Kind.OWN_GRADIENT) for rank in range(size)]
        for name in now.named(Kind.OWN_GRADIENT) if size > 1 else ():
            own = {rank: gradients[name] for rank, gradients in enumerate(held) if name in gradients}
            own = {rank: count_sketch.if_large(gradient) for rank, gradient in own.items()}
            mean = functools.reduce(np.add, (gradient / divisor for gradient in own.values()))
            hint = functools.partial(hints.gradient, groups=size, own=own)
            measured = compare.tensor("reduction", now, Key(Kind.REDUCED_GRADIENT, name), compare.constant(mean), hint)
            parts = sum(map(norm, own.values())) / divisor
            noise = self._tolerance.noise_of_sum(parts) if name in self._quiet else None
            yield replace(measured, kind="gradient", parts=parts, noise=noise)

    def update(self, now: Snapshot) -> list[Comparison]:
        if self._run.is_written_down:
            return self._followed
        if self._gave_up:
            self._connections.note(replace(self._gave_up, checks=("update",), step=now.step or 0))
        found = list(updates.by_copy(now, self._run.old, *self._updater)) if self._updater else []
        return found or updates.by_recipes(now, self._connections.alive)

    def summaries(self, now: Snapshot, comparisons: list[Comparison]) -> Sketches:
        """A script may change weights between its updates, so each step brings its own starting point."""
        old, telling = now.named(Kind.WEIGHT, old=True), self._run.gradients.keys() - self._quiet
        new = {name: array for name, array in now.named(Kind.WEIGHT).items() if name in telling}
        state = {key: array for key, array in now.whole(Kind.STATE).items() if key.name in telling}
        others = state | now.whole(Kind.BUFFER, Kind.LEARNING_RATE)
        return sketches({name: self._run.gradients[name] for name in new}, differences(new, old), others)

    def observed(self, now: Snapshot) -> Sketches:
        """An average of a weight that only rounding moves would make any change look large."""
        found, quiet = _observed(now), tuple(f".{name}" for name in self._quiet)
        return {label: found[label] for label in found if not (label.startswith("extra ") and label.endswith(quiet))}

    def afterwards(self, now: Snapshot) -> Compared:
        reported = self._case.verify.evaluation and any(rank.script.evaluated.numbers for rank in now.ranks)
        self._tell_evaluation(now, self._modes.conclude(self._run) if reported else [])
        return Compared(None, [], {label + AFTERWARDS: value for label, value in _observed(now).items()})


def _observed(now: Snapshot) -> Sketches:
    """Each label from the first rank that has it."""
    return {label: value for rank in reversed(now.ranks) for label, value in rank.script.observed.items()}
