"""The anchored reference: take the run's weights before each step, and repeat that one step."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import numpy as np

from suite.reference import compare
from suite.reference.base import Connections
from suite.reference.expected import Expected, measure, widened
from suite.reference.model.perturbed import NUDGE
from suite.reference.model.replay import Replay
from suite.reference.model.updates import Updates
from suite.schema.messages import Compared
from suite.schema.record import Comparison, Effect, Note
from suite.trace.arrays import Named, distance, norm, nudged, sketches, summarised
from suite.trace.formats import EPSILON, HALF
from suite.trace.kinds import Kind
from suite.trace.steps import Snapshot
from suite.workloads.base import BoundWorkload

KINK_PROBES = 6
OVERFLOW_MARGIN = 4
"""A rank's part of a sum may be larger than the sum. For each rank, it is taken to be no more than this much so."""
RESCALE = 0.7
"""Any factor that is no power of two."""
UNREPEATABLE = Note(
    Effect.UNVERIFIED,
    "the model draws random numbers that the reference cannot repeat here",
    ("loss", "gradients", "buffers", "inference"),
)
Nearby = Callable[[int, int], Expected]
"""The step again from nudged weights, given a seed and a sign for the nudge."""


class ModelReference:
    def __init__(self, workload: BoundWorkload, connections: Connections) -> None:
        self._case, self._connections, self._tolerance = workload.case, connections, connections.tolerance
        self._replay = Replay(workload, connections.setup.reference, connections.alive)
        self._replay.sublayers, self._replay.branches = connections.sublayers, connections.branches
        self._updaters = others = connections.updaters
        self._updates = Updates(self._replay, others.share, others.elsewhere) if others else Updates(self._replay)
        self._is_noise: dict[str, bool] = {}
        self._doubts: list[Note] = []
        """What would make a difference at this step no proof of a fault."""

    @functools.cached_property
    def _wide(self) -> Replay:
        return self._replay.in_float64()

    def compare(self, trace: Iterable[Snapshot]) -> Iterator[Compared]:
        for before, now in itertools.pairwise(trace):
            yield self._evaluation(now) if now.step is None else self._step(before, now, now.step)

    def _step(self, before: Snapshot, now: Snapshot, step: int) -> Compared:
        weights = before.named(Kind.WEIGHT)
        comparisons = self._passes(before, now, step, weights)
        for note in () if self._tolerance.within_limits(comparisons) else self._doubts:
            self._connections.note(replace(note, step=step))
        self._connections.alive()
        summaries = {}
        if summarised(step, self._case.verified_steps - 1) and not now.ranks[0].overflow:
            summaries = sketches(now.named(Kind.GRADIENT), {}, {})
        updated = self._updates.compare(before, now)
        if self._updaters:
            updated = self._updaters.joined(updated, weights)
        comparisons += updated.comparisons
        summaries |= updated.sketches
        if summaries:
            summaries |= sketches({}, {}, now.whole(Kind.BUFFER))
        quiet = {comparison.tensor for comparison in comparisons if comparison.noise is not None and comparison.norm}
        summaries = {label: value for label, value in summaries.items() if label.rpartition(" ")[2] not in quiet}
        return Compared(step, comparisons, summaries, now.received)

    def _passes(self, before: Snapshot, now: Snapshot, step: int, weights: Named) -> list[Comparison]:
        """Forward and backward. A run that need not match bit for bit, and misses, is looked at more closely."""
        buffers = [before.named(Kind.BUFFER, shard=shard) for shard in range(self._case.mesh.shards)]
        half, tolerance = self._case.precision in HALF, self._tolerance
        nudge = EPSILON[self._case.precision] * (1 if half else NUDGE)

        def expect(replay: Replay, anchor: Named, scale: float = now.ranks[0].loss_scale) -> Expected:
            replay.model.load(anchor)
            found = replay.expect(step, buffers, scale, now)
            # A whole sum can overflow float16 where each rank's part of it does not.
            retry = scale > 1 and not now.ranks[0].overflow and found.overflowed
            return expect(replay, anchor, scale / 4) if retry else found

        wide = functools.cache(lambda: expect(self._wide, weights))

        def nearby(seed: int, sign: int) -> Expected:
            return expect(self._replay, nudged(weights, seed, sign * nudge))

        expected = expect(self._replay, weights)
        self._doubts = expected.notes + [UNREPEATABLE] * expected.unrepeatable
        noise = self._half_noise(expected, wide) if half else self._noise(expected, nearby)
        against = functools.partial(measure, now, noise=noise, last=before.named(Kind.GRADIENT))
        comparisons = against(expected)
        if all(rank.overflow for rank in now.ranks) and not expected.overflowed:
            larger = OVERFLOW_MARGIN * self._case.world_size
            if not expect(self._replay, weights, now.ranks[0].loss_scale * larger).overflowed:
                hint = f"was skipped for an overflow, and the reference has none at {larger} times the loss scale"
                return [*comparisons, Comparison("update", step, None, "update", None, math.inf, 1.0, hint=hint)]
        if self._connections.setup.arithmetic.same or tolerance.within_floors(comparisons):
            return comparisons

        # A ReLU or pooling window within rounding of its kink may tip either way, and moves whole gradients by a
        # per cent. Nudged weights tip it too, and give an equally right reference.
        small = self._replay.is_small()
        if small and not half and tolerance.may_be_a_kink(comparisons):
            for seed, sign in itertools.product(range(KINK_PROBES), (1, -1)):
                if tolerance.within_floors(other := against(nearby(seed, sign))):
                    return other
        if half:  # another loss scale rounds the backward pass anew, and tips no kink
            rescaled = expect(self._replay, weights, now.ranks[0].loss_scale * RESCALE)
            if tolerance.within_limits(comparisons := widened(comparisons, expected, rescaled, tolerance)):
                return comparisons
        if self._case.precision == "fp64":
            return comparisons
        comparisons = widened(comparisons, expected, wide(), tolerance)
        # In a large model, or in half precision, some unit always sits on a kink, and float64 tips other ones.
        for seed in range(1 if not small else KINK_PROBES if half else 0):
            if tolerance.within_limits(comparisons) or (half and not tolerance.may_be_a_kink(comparisons)):
                break
            for sign in 1, -1:
                comparisons = widened(comparisons, expected, nearby(seed, sign), tolerance)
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

    def _half_noise(self, expected: Expected, wide: Callable[[], Expected]) -> dict[str, float]:
        """The same in half precision, where a nudge moves small gradients too. Only rounding is gone in float64."""
        norms, tolerance = {name: norm(gradient) for name, gradient in expected.gradients.items()}, self._tolerance
        largest = max(norms.values(), default=0.0)
        small = {name: size for name, size in norms.items() if tolerance.may_be_half_noise(size, largest)}
        for name in [name for name, size in small.items() if size and name not in self._is_noise]:
            self._is_noise[name] = norm(wide().gradients.get(name, expected.gradients[name])) < 1e-3 * norms[name]
        least = tolerance.noise_beside(max(self._case.loss_factor, largest)) if not expected.overflowed else 0.0
        return {n: max(least, tolerance.noise_from(size)) for n, size in small.items() if not size or self._is_noise[n]}

    def _evaluation(self, now: Snapshot) -> Compared:
        workload, model, comparisons = self._replay.workload, self._replay.model, []
        batch = workload.batch(workload.ids(0), test=True)
        by_shard = {}
        for shard in range(self._case.mesh.shards):
            model.load({key.name: array for key, array in now.whole(Kind.WEIGHT, Kind.BUFFER, shard=shard).items()})
            by_shard[shard] = {name: np.asarray(value) for name, value in model.predict(batch).items()}
        for key in dict.fromkeys(key for rank in now.ranks for key in rank.tensors if key.kind is Kind.OUTPUT):
            by_rank = [by_shard[rank.position.shard][key.name.rpartition(" ")[2]] for rank in now.ranks]
            comparisons.append(compare.tensor("inference", now, key, by_rank.__getitem__))
        return Compared(None, comparisons, streamed=now.received)
