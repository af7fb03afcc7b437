"""A script's step against what its copies gave."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from suite.reference import compare
from suite.reference.base import Connections
from suite.reference.expected import Expected, measure, widened
from suite.reference.model.perturbed import NUDGE
from suite.reference.script.repetition import Outcome, RankSteps, Repetition
from suite.schema.record import Comparison
from suite.trace.arrays import Array, Named, distance, keyed, norm
from suite.trace.formats import EPSILON
from suite.trace.kinds import Key, Kind

if TYPE_CHECKING:
    from suite.checks.limits import Tolerance

PROBES = 3
"""Pairs of nudges. A script takes each as a whole step, so it gets fewer than a built-in model."""
MOST_FACTOR = 4096


class Measuring:
    def __init__(self, connections: Connections, repetition: Repetition) -> None:
        self.repetition, self._tolerance = repetition, connections.tolerance
        self._is_noise: dict[str, bool] = {}

    def passes(self, step: RankSteps, last: Named) -> tuple[list[Comparison], Outcome]:
        """Forward and backward. A step that misses is looked at more closely, as a built-in model's is."""
        outcome, half = self.repetition.repeat(step), step.now.ranks[0].script.precision
        plain, tolerance = outcome.expected, replace(self._tolerance, precision=half or self._tolerance.precision)
        small = self._noise_bounds(plain.gradients, tolerance)

        def against(expected: Expected, unknown_is_noise: bool = False) -> list[Comparison]:
            noise = {name: bound for name, bound in small.items() if self._is_noise.get(name, unknown_is_noise)}
            found = measure(step.now, _comparable(step, expected, outcome), noise, last)
            return self._rescaled(step, [replace(each, precision=half) for each in found], expected)

        if tolerance.within_floors(comparisons := against(plain)):
            return comparisons, outcome
        if not tolerance.may_be_a_kink(comparisons := against(plain, unknown_is_noise=True)):
            return comparisons, outcome
        probes, nudge = list[Expected](), EPSILON[half] if half else NUDGE * EPSILON["fp32"]
        for seed, sign in itertools.product(range(PROBES), (1, -1)):
            if (probe := self.repetition.nearby(step, plain, seed, sign * nudge)) is None:
                break
            # A gradient that is merely small survives a nudge of the weights. One that is only rounding does not.
            for name in (small.keys() & probe.gradients.keys()) - self._is_noise.keys():
                own = plain.gradients[name]
                self._is_noise[name] = distance(probe.gradients[name], own) >= (0.5 if half else 0.1) * norm(own)
            for expected in plain, probe:
                if tolerance.within_floors(comparisons := against(expected)):
                    return comparisons, outcome
            probes.append(probe)
            comparisons = against(plain)
            for each in probes:
                comparisons = widened(comparisons, plain, each, tolerance)
            if half and tolerance.within_limits(comparisons):  # no nudge is small enough to land on the run's kinks
                break
        return comparisons, outcome

    @staticmethod
    def _noise_bounds(gradients: Named, tolerance: Tolerance) -> dict[str, float]:
        """The gradients that are small enough to be only rounding, each with how far that could move it."""
        norms = {name: norm(gradient) for name, gradient in gradients.items()}
        largest = max(norms.values(), default=0.0)
        bound = tolerance.noise_beside(max(1.0, largest))
        in_half = {name: size for name, size in norms.items() if tolerance.may_be_half_noise(size, largest)}
        found = {name: bound for name, size in norms.items() if size <= bound}
        return found | {name: max(bound, tolerance.noise_from(size)) for name, size in in_half.items()}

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

    def update(self, step: RankSteps, outcome: Outcome) -> Iterator[Comparison]:
        """The first copy's, which was given the run's gradients, and has the script's own optimizer."""
        now, matching, copy = step.now, self.repetition.matching, outcome.copies[0]

        def start(rank: int, key: Key) -> Array:
            return now.arrays[now.ranks[rank].tensors[key._replace(old=True)].digest]

        state = {
            key._replace(name=matching.names[key.name]): matching.restored(key.name, array)
            for key, array in copy.state.items()
        }
        new = compare.precise(keyed(Kind.WEIGHT, matching.to_run(copy.weights)) | state)
        yield from compare.update(now, start, step.old, {name: new[name] for name in new if name in step.old})
        yield from compare.state(now, state, None)
        yield from compare.rounded_masters(now)
        for name, gradient in matching.to_run(copy.clipped).items() if not now.ranks[0].overflow else ():
            found = compare.tensor("update", now, Key(Kind.CLIPPED_GRADIENT, name), compare.constant(gradient))
            yield replace(found, precision=now.ranks[0].script.precision)


def _comparable(step: RankSteps, expected: Expected, outcome: Outcome) -> Expected:
    """Without what the copies cannot vouch for."""
    held = {key.name for rank in step.now.ranks for key in rank.tensors if key.kind is Kind.BUFFER}
    if not expected.losses and len(step.readers) > 1:  # a global batch moves the others once for each shard
        held &= {name for rank in step.now.ranks for name in rank.script.synchronised}
    once = all(math.isclose(copy.rounds, 1) for copy in outcome.copies)  # each round moves batch norm's statistics
    buffers = [{name: array for name, array in each.items() if name in held and once} for each in expected.buffers]
    # A script that takes its rank's share of each batch by hand takes all of it when alone.
    losses = [] if any(copy.altered for copy in outcome.copies) else expected.losses
    return replace(expected, buffers=buffers, losses=losses)
