"""One step of a workload, taken by a single plain process."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from dataclasses import replace

from suite.capture import borrowing
from suite.capture.sublayers import SublayerTap
from suite.reference import draws
from suite.reference.expected import Expected
from suite.reference.model.helpers import SHARDS_EACH, Branches, Order
from suite.schema.record import Method
from suite.trace.arrays import Named
from suite.trace.kinds import Kind
from suite.trace.steps import Snapshot, Sparse
from suite.workloads import optimizer, precision, seeding
from suite.workloads.base import Batch, BoundWorkload, mean_loss
from suite.workloads.model import ModelWorkload
from suite.workloads.network import EagerModel


class Replay:
    def __init__(
        self, workload: BoundWorkload, method: Method, alive: Callable[[], None], dtype: str | None = None
    ) -> None:
        self.workload, self.method, self.alive = workload, method, alive
        self.model = workload.plain_model(dtype or precision.dtype(workload.case))
        self.sublayers: SublayerTap | None = None
        self.branches: Callable[[], Branches] | None = None
        """The processes that would take some of the shards. They are started by the first call."""
        self.slow = False
        """Even two shards are worth a helper."""
        self._wide = dtype is not None

    def in_float64(self) -> Replay:
        workload = self.workload.varied(precision="fp32")  # the same inputs, and no autocast
        wide = Replay(workload, self.method, self.alive, "float64")
        wide.branches = self.branches
        return wide

    def is_small(self) -> bool:
        return self.workload.is_small(self.weights)

    @functools.cached_property
    def weights(self) -> int:
        with borrowing.singly():
            return sum(array.size for array in self.model.read(Kind.WEIGHT).values())

    def expect(
        self, step: int, buffers: list[Named] | None = None, loss_scale: float = 1.0, run: Snapshot | None = None
    ) -> Expected:
        """Forward and backward from the model's present weights, with each shard's buffers and the run's draws."""
        branches = self.branches() if self.branches and self._spreads() else None
        weights, shards = self.model.read(Kind.WEIGHT) if branches else {}, range(self.workload.case.mesh.shards)
        order = Order(step, shards, weights, dict(enumerate(buffers or [])), loss_scale, run, self._wide)
        return self.shared_with(branches, order) if branches else self._alone(order)

    def _spreads(self) -> bool:
        """A small model's passes take less time than handing them out."""
        many = self.method.mode == "per_shard" and self.workload.case.mesh.shards > (1 if self.slow else SHARDS_EACH)
        return many and isinstance(self.workload, ModelWorkload) and not self.sublayers and not self.is_small()

    def shared_with(self, branches: Branches, order: Order) -> Expected:
        branches.start(order)
        expected = self._alone(replace(order, shards=branches.own))
        for later in branches.results():
            expected.extend(later)
            self.alive()
        return expected

    def _alone(self, order: Order) -> Expected:
        step, buffers, loss_scale, run = order.step, order.buffers, order.loss_scale, order.run
        recorded = self.method.draws == "recorded"
        count = self.workload.case.mesh.shards
        per_shard = self.method.mode == "per_shard"
        shards: list[int | None] = list(order.shards) if per_shard else [None]
        expected, all_losses, all_batches = Expected(), [], []
        for shard in shards:
            if buffers:
                self.model.load(buffers[shard or 0])
            batches = self.workload.shard(step, shard)
            if recorded and run:
                draws.player().load(run, shard)
            with self._watched(step, shard or 0, loss_scale):
                losses, gradients = self.model.backward(batches, loss_scale)
            expected.notes += draws.player().unload() if recorded else []
            expected.add(gradients, count if per_shard else 1)
            expected.buffers += [self.model.read(Kind.BUFFER)] * (1 if per_shard else count)
            expected.losses += [mean_loss(losses, batches)] if per_shard else []
            all_losses += losses
            all_batches += batches
            self.alive()
        expected.mean_loss = mean_loss(all_losses, all_batches)
        expected.terms = sum(batch.terms for batch in all_batches)
        expected.unrepeatable = (recorded or not self.method.dropout) and self._drew(all_batches[-1])
        return expected

    def _watched(self, step: int, shard: int, loss_scale: float) -> contextlib.AbstractContextManager[None]:
        if self.sublayers and isinstance(self.model, EagerModel):
            return self.sublayers.watching(step, self.model.network, shard, loss_scale)
        return contextlib.nullcontext()

    def _drew(self, last: Batch) -> bool:
        after = seeding.next_draws()
        self.workload.reseed(last)
        return after != seeding.next_draws()

    def update(self, gradients: Named, overflow: bool = False, sparse: Sparse | None = None) -> float:
        """Take the optimizer's step, and return the learning rate that it used."""
        rate = optimizer.learning_rate(self.model.optimizer)
        if not overflow:
            self.model.update(gradients, sparse or {})
        optimizer.advance(self.model.optimizer)
        return rate
