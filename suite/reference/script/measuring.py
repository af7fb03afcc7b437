"""A script's step against what its copies gave."""

from __future__ import annotations

import functools
from dataclasses import replace

from suite.reference import compare
from suite.reference.base import PASSES, Connections
from suite.reference.expected import Expected, measure
from suite.reference.rounding import Again, NoiseBounds, Rounding
from suite.reference.script.matching import Matching
from suite.reference.script.protocol import CannotRepeatError
from suite.reference.script.repetition import RankSteps, Repetition, Replayed
from suite.schema.record import Comparison, Effect, Note
from suite.trace.arrays import Named

SEEDS = 3
"""Of nudges. A script takes each as a whole step, so it gets fewer than a built-in model."""
MOST_FACTOR = 4096


class Measuring:
    def __init__(self, connections: Connections, repetition: Repetition) -> None:
        self.repetition, self._tolerance = repetition, connections.tolerance
        self._rounding = Rounding()

    def passes(self, step: RankSteps, last: Named) -> tuple[list[Comparison], Replayed]:
        """Forward and backward. `last` is the run's gradients of the step before."""
        outcome, half = self.repetition.repeat(step), step.now.ranks[0].script.precision
        plain, tolerance = outcome.expected, replace(self._tolerance, precision=half or self._tolerance.precision)

        def against(expected: Expected, noise: NoiseBounds) -> list[Comparison]:
            found = measure(step.now, _comparable(step, expected, outcome, self.repetition.matching), noise, last)
            found = tolerance.over_wire(found, wire) if (wire := step.now.ranks[0].script.wire) else found
            return self._rescaled(step, [replace(each, precision=half) for each in found], expected)

        probed, obstacles = list[int](), list[CannotRepeatError]()

        @functools.lru_cache(1)
        def nudged(seed: int, size: float) -> Expected | None:
            try:
                probe = self.repetition.nearby(step, plain, seed, size)
            except CannotRepeatError as error:
                obstacles.extend([error] if not probed or error.by_machine else [])
                return None
            probed.append(seed)
            return probe

        alike = len(outcome.copies) == len(step.now.ranks)
        found = self._rounding.search(plain, against, Again(nudged, SEEDS, alike=alike), tolerance)
        if obstacles and tolerance.may_be_a_kink(found):  # so rounding may be all that is wrong with the step
            plain.notes.append(Note(Effect.UNVERIFIED, f"rounding could not be measured: {obstacles[0]}", PASSES))
        return found, outcome

    def _rescaled(self, step: RankSteps, comparisons: list[Comparison], expected: Expected) -> list[Comparison]:
        """A loss may be divided by the ranks or micro-batches whose gradients are then summed, not averaged."""
        losses = [each for each in comparisons if each.check == "loss"]
        others = [each for each in comparisons if each.check != "loss"]
        ran = [rank.loss for rank in step.now.ranks if rank.loss is not None]
        ratio = sum(ran) / len(ran) / expected.mean_loss if ran and expected.mean_loss else 1.0
        if not 1 / MOST_FACTOR < ratio < MOST_FACTOR or self._tolerance.within_floors(losses):
            return comparisons
        factor = round(ratio) if ratio >= 1 else 1 / round(1 / ratio)
        if factor == 1 or not self._tolerance.may_be_a_kink(each for each in others if each.check == "gradients"):
            return comparisons

        def rescaled(loss: Comparison) -> Comparison:
            rank = None if loss.rank is None else step.now.ranks[loss.rank]
            wanted = expected.mean_loss if rank is None else expected.losses[rank.position.shard]
            run = sum(ran) / len(ran) if rank is None else rank.loss or 0.0
            return replace(compare.loss(loss.step, loss.rank, run / factor, wanted), precision=loss.precision)

        return [*map(rescaled, losses), *others]


def _comparable(step: RankSteps, expected: Expected, outcome: Replayed, matching: Matching) -> Expected:
    """Without what the copies cannot vouch for."""
    held, by_shard = step.buffers, [step.buffers] * len(expected.buffers)
    if not expected.losses and len(step.readers) > 1:  # a global batch has no counterpart of what is one shard's own
        shared = step.common_buffers.union(*(rank.script.synchronised for rank in step.now.ranks))
        first = shared | {matching.names.get(name, "") for name in outcome.copies[0].of_first_shard}
        by_shard = [held & first, *[held & shared] * (len(by_shard) - 1)]
    buffers = [{n: each[n] for n in each if n in names} for each, names in zip(expected.buffers, by_shard, strict=True)]
    # A script that takes its rank's share of each batch by hand takes all of it when alone.
    losses = [] if any(copy.altered for copy in outcome.copies) else expected.losses
    return replace(expected, buffers=buffers, losses=losses)
