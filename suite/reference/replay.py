"""One step of a problem, taken by a single plain process."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import paddle

from suite.record import Promise
from suite.training import layers, optimizer, precision, seeding
from suite.training.problem import Batch, Problem, mean_loss
from suite.training.tensors import Named, Tensors, norm

MOST_SHARDS_KEPT = 8
SMALL_WEIGHTS, SMALL_BATCH = 2_000_000, 100_000


@dataclass
class Expected:
    """What a step should give."""

    mean_loss: float = 0.0
    losses: list[float] = field(default_factory=list)
    """By data-parallel group; empty for a global batch."""
    gradients: Named = field(default_factory=dict)
    parts: dict[str, float] = field(default_factory=dict)
    own: list[Named] = field(default_factory=list)
    """Each group's gradients before the exchange, where there are few enough to keep."""
    buffers: list[Named] = field(default_factory=list)
    unrepeatable: bool = False
    """The forward pass drew random numbers, in a case whose ranks may draw other ones."""


class EagerModel:
    """An eager network and its optimizer, behind the few calls that a replay needs."""

    def __init__(self, problem: Problem, dtype: str) -> None:
        self._problem, self._dtype = problem, dtype
        with precision.default_dtype(dtype):
            self._network, self.optimizer = problem.seeded()
        self._named = layers.parameters(self._network)
        self._sparse: set[str] = set()

    def load(self, arrays: Named) -> None:
        layers.assign(self._named, arrays)

    def read(self, kind: str) -> Named:
        return {name: value.numpy() for name, value in self._named.items() if layers.kind(value) == kind}

    def backward(self, batches: list[Batch], loss_scale: float) -> tuple[list[float], Named]:
        """The batches' losses, and their accumulated gradients."""
        self._clear()
        losses = []
        with precision.default_dtype(self._dtype):
            for batch in batches:
                self._problem.reseed(batch)
                loss = self._problem.loss(self._network, self.optimizer, batch)
                (loss * (batch.scale * loss_scale)).backward()
                losses.append(loss.item())
        gradients = layers.gradients(self._named)
        self._sparse.update(layers.sparse_gradients(self._named))
        return losses, gradients if loss_scale == 1 else {name: g / loss_scale for name, g in gradients.items()}

    def update(self, gradients: Named, sparse: layers.Sparse) -> None:
        self._clear()
        merged = {name: layers.sparse_rows(gradients[name]) for name in self._sparse & gradients.keys()}
        layers.give_gradients(self._named, gradients, merged | sparse)
        self.optimizer.step()

    def state(self) -> Tensors:
        return layers.state(self.optimizer, self._named)

    def predict(self, batch: Batch) -> Named:
        self._network.eval()
        with paddle.no_grad():
            return self._problem.predict(self._network, batch)

    def _clear(self) -> None:
        for parameter in self._named.values():
            if not parameter.stop_gradient and parameter.grad is not None:
                parameter.clear_gradient(False)


class Replay:
    def __init__(self, problem: Problem, promise: Promise, alive: Callable[[], None], dtype: str | None = None) -> None:
        self.problem, self.promise, self.alive = problem, promise, alive
        dtype = dtype or precision.dtype(problem.case)
        self.model: EagerModel = problem.plain_model(dtype) or EagerModel(problem, dtype)

    def is_small(self) -> bool:
        """Whether a few extra passes cost next to nothing."""
        weights = sum(array.size for array in self.model.read("weight").values())
        inputs = int(np.prod(self.problem.input_shape())) * len(self.problem.ids(0))
        return weights <= SMALL_WEIGHTS and inputs <= SMALL_BATCH

    def expect(self, step: int, buffers: list[Named] | None = None, loss_scale: float = 1.0) -> Expected:
        """Forward and backward from the model's present weights, and each group's buffers if given."""
        groups = self.problem.case.mesh.dp
        per_shard = self.promise.reference == "per_shard"
        shards: list[int | None] = list(range(groups)) if per_shard else [None]
        expected, all_losses, all_batches = Expected(), [], []
        for shard in shards:
            if buffers:
                self.model.load(buffers[shard or 0])
            batches = self.problem.shard(step, shard)
            losses, gradients = self.model.backward(batches, loss_scale)
            self._add(expected, gradients, len(shards))
            expected.buffers += [self.model.read("buffer")] * (1 if per_shard else groups)
            expected.losses += [mean_loss(losses, batches)] if per_shard else []
            all_losses += losses
            all_batches += batches
            self.alive()
        expected.mean_loss = mean_loss(all_losses, all_batches)
        expected.unrepeatable = not self.promise.dropout and self._drew(all_batches[-1])
        return expected

    def _drew(self, last: Batch) -> bool:
        after = seeding.next_draws()
        self.problem.reseed(last)
        return after != seeding.next_draws()

    @staticmethod
    def _add(expected: Expected, gradients: Named, shards: int) -> None:
        if 1 < shards <= MOST_SHARDS_KEPT:
            expected.own.append(gradients)
        for name, gradient in gradients.items():
            share = gradient / shards
            expected.parts[name] = expected.parts.get(name, 0.0) + norm(share)
            if name in expected.gradients:
                share += expected.gradients[name]
            expected.gradients[name] = share

    def update(self, gradients: Named, overflow: bool = False, sparse: layers.Sparse | None = None) -> float:
        """Take the optimizer's step, and return the learning rate that it used."""
        rate = optimizer.learning_rate(self.model.optimizer)
        if not overflow:
            self.model.update(gradients, sparse or {})
        optimizer.advance(self.model.optimizer)
        return rate
