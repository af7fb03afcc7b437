"""Chooses how copies repeat a script's step: shard by shard or on the global batch, and under which layout."""

from __future__ import annotations

import contextlib
import functools
import math

from suite.reference.base import PASSES, Connections
from suite.reference.script import matching
from suite.reference.script.measuring import Measuring
from suite.reference.script.protocol import CannotRepeatError, Repeated
from suite.reference.script.repetition import RankSteps, Repetition, Replayed
from suite.schema.record import Cause, Comparison, Effect, Note
from suite.trace import count_sketch
from suite.trace.arrays import Named
from suite.trace.kinds import Key, Kind
from suite.trace.steps import Snapshot

GUESSED = (
    "the ranks name their weights otherwise than the script alone does, and matching them by shape and order "
    "does not give the run's loss. Give both the same names in state_dict"
)
FUSED = "{} may hold several weights in one, and no usual layout of them gives the run's loss"
ALTERED = (
    "alone, the script gives its model other inputs than its ranks did, which reach it by no loader, queue, "
    "paddle.to_tensor or index of a tensor. Take each batch in by one of those"
)
DREW = "the model draws random numbers that a copy of the script cannot be given"
MOVED_AGAIN = Note(Effect.UNVERIFIED, "alone, the script accumulates more batches, and each moves them", ("buffers",))
FORGOTTEN = "it first did so too late for a copy to take the earlier steps again. Set verify.reference=global_batch"
MOST_KEPT = 2**28
"""Bytes of earlier steps, with which a copy that starts late catches up. The first step is kept for the second."""
ABOUT = 0.2
"""Tells a factor of two or more from one. What it selects is then held to the usual limits."""
Passes = tuple[list[Comparison], Replayed]


class Modes:
    def __init__(self, connections: Connections) -> None:
        self._connections, self._tolerance = connections, connections.tolerance
        self._ways: list[Measuring] = []
        """The ways of repeating a step that are still open, the likeliest first."""
        self._last: Named = {}
        self._earlier: list[Snapshot] | None = []
        self._whole_has_spoken = False
        """The global batch has been tried, and the run did not meet it."""

    def repeat(self, step: RankSteps) -> tuple[Measuring, Passes]:
        """The forward and backward passes, in the way that suits the run best. Raises CannotRepeatError."""
        may_join = self._may_join(step)
        found = self._best(step) if self._ways else self._first_step(step)
        way, (comparisons, outcome) = found
        # Data that has crossed ranks, or a count that is fixed for all of them, shows in the loss or in the buffers.
        forward = (each for each in comparisons if each.check != "gradients")
        suspect = doubts(step, outcome) or any(rank.script.collective for rank in step.now.ranks)
        differs = not self._is_met(comparisons if suspect else list(forward))
        if may_join and differs and not (way.repetition.whole_batch or self._whole_has_spoken):
            found = self._on_global_batch(step, way, outcome) or found
        self._last = {name: count_sketch.if_large(gradient) for name, gradient in step.gradients.items()}
        self._keep(_for_passes(step.now, way.repetition.has_updated) if may_join else None)
        return found

    def conclude(self, end: RankSteps) -> list[Repeated]:
        """The copies, once they have done what follows the last step. One that cannot is no fault of the run's."""
        with contextlib.suppress(CannotRepeatError):
            return self._ways[0].repetition.conclude(end) if self._ways else []
        return []

    def _is_met(self, comparisons: list[Comparison]) -> bool:
        return self._tolerance.within_limits(comparisons)

    def _keep(self, now: Snapshot | None) -> None:
        if self._earlier is not None and now:
            self._earlier.append(now)
            batches = (each for kept in self._earlier for rank in kept.ranks for each in rank.script.batches.values())
            size = sum(len(batch.content) for each in batches for batch in each if batch)
            arrays = {digest: array for kept in self._earlier for digest, array in kept.arrays.items()}
            if len(self._earlier) > 1 and size + sum(array.nbytes for array in arrays.values()) > MOST_KEPT:
                self._earlier = None

    def _on_global_batch(self, step: RankSteps, shards: Measuring, theirs: Replayed) -> tuple[Measuring, Passes] | None:
        """The shards disagree with the run. If copies that have taken every step in another way agree, it is right."""
        self._whole_has_spoken, plain = True, _is_off_by_the_ranks(step, theirs)
        crossing = next((rank.script.crossing for rank in step.now.ranks if rank.script.crossing), "")
        start = functools.partial(Repetition, self._connections, layout=shards.repetition.matching.layout)
        found: tuple[Measuring, Passes] | None
        try:
            found = whole = self._caught_up(start(True), step)
            if not self._is_met(found[1][0]) and self._is_summed(step, found[1][1], {}, theirs):
                found = whole = self._caught_up(start(True, summed=True), step)
            if crossing and not (plain or self._is_met(found[1][0])):  # each rank's loss may be a mean of its own
                found = self._caught_up(start(False, guide=start(True)), step)
        except CannotRepeatError as error:
            if (crossing or error.by_machine) and not plain:
                why = f"the script calls {crossing}, and" if crossing else "on the global batch,"
                self._unverified(step, f"{why} {error}", PASSES, error.cause)
            found = None
        if found and not self._is_met(found[1][0]):
            # A doubt counts if the global batch is called for, or else if both have one.
            speaks = bool(crossing) if doubts(step, whole[1][1]) else bool(doubts(step, theirs))
            found = whole if speaks and not plain else None
        self._only(found[0] if found else shards)
        return found

    def _caught_up(self, repetition: Repetition, step: RankSteps) -> tuple[Measuring, Passes]:
        self._ways.append(way := Measuring(self._connections, repetition))
        if self._earlier is None:
            raise CannotRepeatError(FORGOTTEN)
        for now in self._earlier:
            repetition.repeat(RankSteps(now))
        return way, way.passes(step, self._last)

    def _only(self, *ways: Measuring) -> None:
        for way in set(self._ways) - set(ways):
            way.repetition.close()
        self._ways = list(ways)

    def close(self) -> None:
        self._only()

    def _unverified(self, step: RankSteps, why: str, checks: tuple[str, ...], cause: Cause = "") -> None:
        self._connections.note(Note(Effect.UNVERIFIED, why, checks, step.now.step or 0, cause=cause))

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
        try:
            way, (comparisons, outcome) = self._best(step)
        except CannotRepeatError as error:
            return self._only_whole(step, layout, error)
        if not (way.repetition.whole_batch and self._is_summed(step, outcome, layout)):
            return way, (comparisons, outcome)
        self.close()
        self._ways = [Measuring(self._connections, Repetition(self._connections, True, layout, summed=True))]
        return self._best(step)

    def _only_whole(
        self, step: RankSteps, layout: matching.Layout, error: CannotRepeatError
    ) -> tuple[Measuring, Passes]:
        """Alone, a script may count on a batch as large as all of its ranks' together, and fail on a shard."""
        hopeless = isinstance(error, matching.UnmatchedError) or error.by_machine
        if not hopeless and self._may_join(step) and not self._ways[0].repetition.whole_batch:
            self.close()
            self._ways = [Measuring(self._connections, Repetition(self._connections, True, layout))]
            with contextlib.suppress(CannotRepeatError):
                way, (comparisons, outcome) = self._best(step)
                if self._is_met(comparisons) or _is_off_by_the_ranks(step, outcome):
                    return way, (comparisons, outcome)
        raise error

    def _may_join(self, step: RankSteps) -> bool:
        return self._connections.case.verify.reference == "auto" and len(step.readers) > 1

    def _is_summed(
        self, step: RankSteps, whole: Replayed, layout: matching.Layout, shards: Replayed | None = None
    ) -> bool:
        """Whether the ranks' loss is one shard's worth of the whole batch's because the script's is too, when alone."""
        ran = [rank.loss for rank in step.now.ranks if rank.loss is not None]
        share = whole.expected.mean_loss / len(step.readers)
        if not (ran and math.isclose(sum(ran) / len(ran), share, rel_tol=ABOUT)):
            return False
        if shards is None:
            with contextlib.closing(Repetition(self._connections, False, layout)) as by_shard:
                shards = by_shard.repeat(step)
        return math.isclose(shards.expected.mean_loss, share, rel_tol=ABOUT)

    def _modes(self, step: RankSteps) -> list[bool]:
        """Whether to take the whole batch. A collective may shape the loss, or only gather it for a log: try both."""
        asked, scripts = self._connections.case.verify.reference, [rank.script for rank in step.now.ranks]
        if len(step.readers) == 1 or asked == "per_shard":
            return [False]
        if asked == "global_batch" or any(script.synchronised for script in scripts):
            return [True]
        return [True, False] if any(script.collective for script in scripts) else [False]

    def _best(self, step: RankSteps) -> tuple[Measuring, Passes]:
        """Of several ways, those that the run meets stay open. If it meets none, the clearest speaks."""
        found, ways = dict[Measuring, Passes](), self._ways
        for way in ways:
            with contextlib.suppress(CannotRepeatError) if way is not ways[-1] or found else contextlib.nullcontext():
                found[way] = way.passes(step, self._last)
        met = [way for way, (comparisons, _) in found.items() if self._is_met(comparisons)]
        plain = [way for way, (_, outcome) in found.items() if _is_off_by_the_ranks(step, outcome)]
        self._only(*(met or (plain or list(found))[:1]))
        return self._ways[0], found[self._ways[0]]


def _for_passes(now: Snapshot, with_update: bool) -> Snapshot:
    """Without the tensors that a copy does not need to take the step."""

    def needed(key: Key) -> bool:
        before = key.kind is Kind.START or (key.old and not key.is_moment)
        given = key.kind in (Kind.GRADIENT, Kind.CLIPPED_GRADIENT) and with_update
        return before or given or key.kind in (Kind.BUFFER, Kind.LEARNING_RATE)

    ranks = now.only(needed).ranks
    return Snapshot(ranks, {held.digest: now.arrays[held.digest] for rank in ranks for held in rank.tensors.values()})


def doubts(step: RankSteps, outcome: Replayed) -> list[Note]:
    """A difference that a copy's own limits may have caused is no regression."""
    found = [*(note for copy in outcome.copies for note in copy.notes), *outcome.expected.notes]
    found += [MOVED_AGAIN for copy in outcome.copies if copy.rounds > 1 and copy.buffers and not copy.rewound]
    if _is_off_by_the_ranks(step, outcome):
        return [note for note in found if note.effect is not Effect.UNVERIFIED]
    copies = outcome.copies
    reasons = [*(copy.doubt for copy in copies), *(ALTERED if copy.altered else DREW * copy.drew for copy in copies)]
    return [*found, *(Note(Effect.UNVERIFIED, why, PASSES) for why in reasons if why)]


def _is_off_by_the_ranks(step: RankSteps, outcome: Replayed) -> bool:
    """Whether the run's loss is exactly the copies' times, or over, their number. Other data would not give that."""
    ran, shards = [rank.loss for rank in step.now.ranks if rank.loss is not None], len(step.readers)
    factors = (shards, 1 / shards) if ran and shards > 1 else ()
    return any(math.isclose(sum(ran) / len(ran), outcome.expected.mean_loss * each, rel_tol=1e-5) for each in factors)
