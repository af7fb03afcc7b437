"""The back end for a model: it builds the model, loads the run's weights before each step, and repeats that step."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from suite.reference import compare, draws
from suite.reference.base import PASSES, Connections
from suite.reference.expected import Expected, measure
from suite.reference.loop import Reference
from suite.reference.model import perturbed
from suite.reference.model.replay import Replay
from suite.reference.model.updates import Updates
from suite.reference.rounding import Again, Rounding
from suite.schema.messages import Compared
from suite.schema.record import BEFORE_TRAINING, Comparison, Effect, Note
from suite.trace.arrays import Named, Sketches, nudged, sketches
from suite.trace.kinds import Kind
from suite.trace.steps import Snapshot
from suite.workloads.base import BoundWorkload

SEEDS = 6
"""Of the nudges that a small model can afford."""
OVERFLOW_MARGIN = 4
"""A rank's part of a sum may be larger than the sum. For each rank, it is taken to be no more than this much so."""
RESCALE = 0.7
"""Any factor that is no power of two."""
UNREPEATABLE = Note(
    Effect.UNVERIFIED, "the model draws random numbers that the reference cannot repeat here", (*PASSES, "inference")
)


class ModelReference(Reference):
    def __init__(self, workload: BoundWorkload, connections: Connections) -> None:
        super().__init__(connections)
        self._replay = Replay(workload, connections.setup.reference, connections.alive)
        self._replay.sublayers, self._replay.branches = connections.sublayers, connections.branches
        self._updaters = others = connections.updaters
        self._updates = Updates(self._replay, others.share, others.elsewhere) if others else Updates(self._replay)
        self._rounding, self._of_update = Rounding(self._case.loss_factor), Sketches()
        self._before = self._now = Snapshot([], {})

    @functools.cached_property
    def _wide(self) -> Replay:
        return self._replay.in_float64()

    def begin(self, now: Snapshot) -> None:
        self._before, self._now = self._now, now
        self._before.forget(lambda key: key.is_moment)  # the optimizer here has its own

    def passes(self, now: Snapshot) -> tuple[list[Comparison], list[Note]]:
        weights, last = self._before.named(Kind.WEIGHT), self._before.named(Kind.GRADIENT)
        buffers = [self._before.named(Kind.BUFFER, shard=shard) for shard in range(self._case.mesh.shards)]
        loss_scale, larger = now.ranks[0].loss_scale, OVERFLOW_MARGIN * self._case.world_size

        def expect(replay: Replay = self._replay, start: Named = weights, scale: float = loss_scale) -> Expected:
            replay.model.load(start)
            found = replay.expect(now.step or 0, buffers, scale, now)
            # A whole sum can overflow float16 where each rank's part of it does not.
            retry = scale > 1 and not now.ranks[0].overflow and found.overflowed
            return expect(replay, start, scale / 4) if retry else found

        plain = expect()
        skipped = all(rank.overflow for rank in now.ranks) and not plain.overflowed
        needless = skipped and not expect(scale=loss_scale * larger).overflowed
        again = Again(
            nudged=lambda seed, size: expect(start=nudged(weights, seed, size)),
            seeds=SEEDS if self._replay.is_small() else 1,
            wide=functools.cache(lambda: expect(self._wide)),
            rescaled=lambda: expect(scale=loss_scale * RESCALE),
            exact=(self._connections.setup.arithmetic.same and not draws.player().rounds_otherwise) or needless,
        )
        search = functools.partial(self._rounding.search, plain, functools.partial(measure, now, last=last))
        try:
            found = search(again, self._tolerance)
        except (RuntimeError, ValueError):  # many of a GPU's kernels have no float64, and any other error comes again
            found = search(replace(again, wide=None), self._tolerance)
        if needless:
            hint = f"was skipped for an overflow, and the reference has none at {larger} times the loss scale"
            found.append(Comparison("update", now.step, None, "update", None, math.inf, 1.0, hint=hint))
        return found, plain.notes + [UNREPEATABLE] * plain.unrepeatable

    def update(self, now: Snapshot) -> list[Comparison]:
        updated = self._updates.compare(self._before, now)
        if self._updaters:
            updated = self._updaters.joined(updated, self._before.named(Kind.WEIGHT))
        self._of_update = updated.sketches
        return updated.comparisons

    def summaries(self, now: Snapshot, comparisons: list[Comparison]) -> Sketches:
        found = sketches(now.named(Kind.GRADIENT), (), {}) | self._of_update | sketches({}, (), now.whole(Kind.BUFFER))
        quiet = {comparison.tensor for comparison in comparisons if comparison.noise is not None and comparison.norm}
        return {label: value for label, value in found.items() if label.rpartition(" ")[2] not in quiet}

    def afterwards(self, now: Snapshot) -> Compared:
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


class Accompanied(ModelReference):
    """With the perturbed runs beside it. Past the verified steps, the trace holds only draws, for them."""

    def compare(self, trace: Iterable[Snapshot]) -> Iterator[Compared]:
        return super().compare(self._followed(trace))

    def _followed(self, trace: Iterable[Snapshot]) -> Iterator[Snapshot]:
        runs = list(perturbed.started(self._replay.workload, self._connections, (1, -1)))
        for now in trace:
            if now.step is None or now.step < self._case.verified_steps:
                yield now
            if now.step is not None and now.step != BEFORE_TRAINING:
                for run in runs:
                    self._connections.perturbed_step(run.take(now.step, now))
