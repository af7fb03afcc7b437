"""A script's step against what its copies gave."""

from __future__ import annotations

import functools
import math
from dataclasses import replace

from suite.reference import compare
from suite.reference.base import PASSES, Connections
from suite.reference.expected import Expected, measure
from suite.reference.rounding import Again, Noise, Rounding
from suite.reference.script.protocol import CannotRepeatError
from suite.reference.script.repetition import Outcome, RankSteps, Repetition
from suite.reference.script.team import CopyLostError
from suite.schema.record import Comparison, Effect, Note
from suite.trace.arrays import Named
from suite.trace.kinds import Kind

SEEDS = 3
"""Of nudges. A script takes each as a whole step, so it gets fewer than a built-in model."""
MOST_FACTOR = 4096


class Measuring:
    def __init__(self, connections: Connections, repetition: Repetition) -> None:
        self.repetition, self._tolerance = repetition, connections.tolerance
        self._rounding = Rounding()

    def passes(self, step: RankSteps, last: Named) -> tuple[list[Comparison], Outcome]:
        """Forward and backward. `last` is the run's gradients of the step before."""
        outcome, half = self.repetition.repeat(step), step.now.ranks[0].script.precision
        plain, tolerance = outcome.expected, replace(self._tolerance, precision=half or self._tolerance.precision)

        def against(expected: Expected, noise: Noise) -> list[Comparison]:
            found = measure(step.now, _comparable(step, expected, outcome, self.repetition.late), noise, last)
            found = tolerance.over_wire(found, wire) if (wire := step.now.ranks[0].script.wire) else found
            return self._rescaled(step, [replace(each, precision=half) for each in found], expected)

        probed, obstacles = list[int](), list[CannotRepeatError]()

        @functools.lru_cache(1)
        def nudged(seed: int, size: float) -> Expected | None:
            try:
                probe = self.repetition.nearby(step, plain, seed, size)
            except CannotRepeatError as error:
                obstacles.extend([error] if not probed or isinstance(error, CopyLostError) else [])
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


def _comparable(step: RankSteps, expected: Expected, outcome: Outcome, late: bool) -> Expected:
    """Without what the copies cannot vouch for."""
    held = {key.name for rank in step.now.ranks for key in rank.tensors if key.kind is Kind.BUFFER}
    if not expected.losses and len(step.readers) > 1:  # a global batch moves the others once for each shard
        held &= {name for rank in step.now.ranks for name in rank.script.synchronised} | (
            step.common_buffers if late else set()
        )
    once = all(math.isclose(copy.rounds, 1) for copy in outcome.copies)  # each round moves batch norm's statistics
    buffers = [{name: array for name, array in each.items() if name in held and once} for each in expected.buffers]
    # A script that takes its rank's share of each batch by hand takes all of it when alone.
    losses = [] if any(copy.altered for copy in outcome.copies) else expected.losses
    return replace(expected, buffers=buffers, losses=losses)
