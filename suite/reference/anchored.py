"""The anchored reference: take the run's weights before each step, and repeat that one step."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from suite.messages import Compared
from suite.problems.problem import Problem
from suite.record import Comparison, Effect, Note
from suite.reference import compare
from suite.reference.base import Bench
from suite.reference.expected import Expected, measure, widened
from suite.reference.replay import Replay
from suite.reference.twin import NUDGE
from suite.reference.updates import Updates
from suite.trace.arrays import Named, distance, norm, nudged, sketches, summarised
from suite.trace.formats import EPSILON, stored
from suite.trace.kinds import Kind
from suite.trace.steps import Snapshot

KINK_PROBES = 6
UNREPEATABLE = Note(
    Effect.EXCUSES,
    "the model draws random numbers that the reference cannot repeat here",
    ("loss", "gradients", "buffers", "inference"),
)
Nearby = Callable[[int, int], Expected]
"""The step again from nudged weights, given a seed and a sign for the nudge."""


class Anchored:
    def __init__(self, problem: Problem, bench: Bench) -> None:
        self._case, self._bench, self._tolerance = problem.case, bench, bench.tolerance
        self._replay = Replay(problem, bench.setup.reference, bench.alive)
        self._replay.sublayers = bench.sublayers
        self._updates = Updates(self._replay)
        self._is_noise: dict[str, bool] = {}

    @functools.cached_property
    def _wide(self) -> Replay:
        return Replay(self._replay.problem, self._replay.method, self._replay.alive, "float64")

    def compare(self, trace: Iterable[Snapshot]) -> Iterator[Compared]:
        for before, now in itertools.pairwise(trace):
            yield self._evaluation(now) if now.step is None else self._step(before, now, now.step)

    def _step(self, before: Snapshot, now: Snapshot, step: int) -> Compared:
        weights, gradients = before.named(Kind.WEIGHT), now.named(Kind.GRADIENT)
        comparisons = self._passes(before, now, step, weights)
        comparisons += self._updates.compare(before, now, weights, gradients)
        summaries = {}
        if summarised(step, self._case.verified_steps - 1):
            moves = {name: array - weights[name] for name, array in now.named(Kind.WEIGHT).items()}
            summaries = sketches(gradients, moves, now.whole(Kind.BUFFER, Kind.STATE))
        quiet = {comparison.tensor for comparison in comparisons if comparison.noise is not None and comparison.norm}
        summaries = {label: value for label, value in summaries.items() if label.rpartition(" ")[2] not in quiet}
        return Compared(step, comparisons, summaries, now.received)

    def _passes(self, before: Snapshot, now: Snapshot, step: int, weights: Named) -> list[Comparison]:
        """Forward and backward. A run that need not match bit for bit, and misses, is looked at more closely."""
        buffers = [before.named(Kind.BUFFER, shard=shard) for shard in range(self._case.mesh.shards)]
        nudge, tolerance = NUDGE * EPSILON[stored(self._case.precision)], self._tolerance

        def expect(replay: Replay, anchor: Named) -> Expected:
            replay.model.load(anchor)
            return replay.expect(step, buffers, now.ranks[0].loss_scale, now)

        def nearby(seed: int, sign: int) -> Expected:
            return expect(self._replay, nudged(weights, seed, sign * nudge))

        expected = expect(self._replay, weights)
        for note in expected.notes + [UNREPEATABLE] * expected.unrepeatable:
            self._bench.note(note)
        against = functools.partial(measure, now, noise=self._noise(expected, nearby), last=before.named(Kind.GRADIENT))
        comparisons = against(expected)
        if self._bench.setup.arithmetic.same or tolerance.within_floors(comparisons):
            return comparisons

        # A ReLU or pooling window within rounding of its kink may tip either way, and moves whole gradients by a
        # per cent. Nudged weights tip it too, and give an equally right reference.
        if tolerance.may_be_a_kink(comparisons) and self._replay.is_small():
            for seed, sign in itertools.product(range(KINK_PROBES), (1, -1)):
                if tolerance.within_floors(other := against(nearby(seed, sign))):
                    return other
        if self._case.precision == "fp32":
            comparisons = widened(comparisons, expected, expect(self._wide, weights), tolerance)
            # In a large model some unit always sits on a kink, and float64 tips other ones than the run.
            if not tolerance.within_limits(comparisons) and not self._replay.is_small():
                for sign in 1, -1:
                    comparisons = widened(comparisons, expected, nearby(0, sign), tolerance)
        return comparisons

    def _noise(self, expected: Expected, nearby: Nearby) -> dict[str, float]:
        """The tensors whose true gradient is zero, each with the size of what rounding may leave in it.

        A gradient that is merely small survives a nudge of the weights. One that is only rounding does not.
        """
        norms = {name: norm(gradient) for name, gradient in expected.gradients.items()}
        bound = self._tolerance.noise_beside(max([self._case.loss_factor, *norms.values()]))
        small = {name: size for name, size in norms.items() if size <= bound}
        if unknown := [name for name, size in small.items() if size and name not in self._is_noise]:
            probe = nearby(0, 1).gradients
            self._is_noise |= {n: distance(probe[n], expected.gradients[n]) > 0.1 * norms[n] for n in unknown}
        return {name: bound for name, size in small.items() if not size or self._is_noise[name]}

    def _evaluation(self, now: Snapshot) -> Compared:
        problem, model, comparisons = self._replay.problem, self._replay.model, []
        batch = problem.batch(problem.ids(0), test=True)
        by_shard = {}
        for shard in range(self._case.mesh.shards):
            model.load({key.name: array for key, array in now.whole(Kind.WEIGHT, Kind.BUFFER, shard=shard).items()})
            by_shard[shard] = {name: np.asarray(value) for name, value in model.predict(batch).items()}
        for key in dict.fromkeys(key for rank in now.ranks for key in rank.tensors if key.kind is Kind.OUTPUT):
            by_rank = [by_shard[rank.position.shard][key.name.rpartition(" ")[2]] for rank in now.ranks]
            comparisons.append(compare.tensor("inference", now, key, by_rank.__getitem__))
        return Compared(None, comparisons, streamed=now.received)
