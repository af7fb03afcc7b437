"""A case's model, optimizer and data, as both the ranks and the reference see them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import paddle

from suite.case import Case
from suite.messages import Pool
from suite.record import Promise
from suite.training import components, layers, optimizer, seeding
from suite.training.tensors import Named

if TYPE_CHECKING:
    from suite.training.strategy import Strategy


@dataclass(frozen=True)
class Batch:
    """What one forward pass takes."""

    ids: tuple[int, ...]
    inputs: Any
    labels: Any
    terms: int
    scale: float = 1.0
    """Multiplies the batch's mean loss, so that the ranks' mean gradient is that of the global batch."""


class Problem(ABC):
    reference = "per_shard"
    ragged = False
    """Samples differ in how many terms they add to the loss."""
    pool: Pool | None = None

    def __init__(self, case: Case) -> None:
        self.case = case

    @abstractmethod
    def build(self) -> tuple[paddle.nn.Layer, Any]:
        """A new eager network and its optimizer."""

    @abstractmethod
    def batch(self, ids: Sequence[int], test: bool = False) -> Batch:
        """The samples at these positions of the stream."""

    @abstractmethod
    def loss(self, model: paddle.nn.Layer, optimizer: Any, batch: Batch) -> paddle.Tensor:
        """One forward pass."""

    def examine(self) -> None:  # noqa: B027
        """Refuse what would only fail later, and less clearly. Runs before any rank starts."""

    def strategy(self) -> Strategy:
        return components.build("strategy", self.case.strategy, self)

    def qualify(self, promise: Promise) -> Promise:
        """The strategy's promise, with what only the problem knows."""
        return promise

    def plain_model(self, dtype: str) -> Any:
        """What the reference trains, where its own `EagerModel` will not do."""
        return None

    def input_shape(self) -> tuple[int, ...]:
        """Of one sample, so that real data can be cut to it. Empty where the problem brings its own data."""
        return ()

    def predict(self, network: paddle.nn.Layer, batch: Batch) -> Named:
        """`prediction`, `loss` and perhaps `accuracy`, for strategies that evaluate."""
        return {}

    def seeded(self) -> tuple[paddle.nn.Layer, Any]:
        """`build`, with the initial weights that the seed gives."""
        with seeding.numpy_initialisers(self.case.seed):
            return self.build()

    def ids(self, step: int) -> range:
        """The global batch."""
        return range(step * self.case.batch_size, (step + 1) * self.case.batch_size)

    def shard(self, step: int, number: int | None) -> list[Batch]:
        """A data-parallel group's micro-batches. With no number, each of them joined across the groups."""
        ids, groups = self.ids(step), self.case.mesh.dp
        total = self.batch(ids).terms if self.ragged else len(ids)
        shards = [ids[group::groups] for group in (range(groups) if number is None else [number])]
        pieces = zip(*(np.array_split(np.array(shard), self.case.pieces) for shard in shards), strict=True)
        batches = [self.batch(np.concatenate(piece).tolist()) for piece in pieces]
        weight = self.case.loss_factor * (1 if number is None else groups)
        return [replace(batch, scale=weight * batch.terms / total) for batch in batches]

    def reseed(self, batch: Batch) -> None:
        """Make a forward pass draw the same dropout masks wherever it runs."""
        seeding.seed_all(self.case.seed, 1, batch.ids[0])

    def optimizer_for(self, network: paddle.nn.Layer) -> Any:
        return optimizer.create(self.case.optimizer, list(layers.parameters(network).values()))


def mean_loss(losses: Sequence[float], batches: Sequence[Batch]) -> float:
    terms = sum(batch.terms for batch in batches)
    return sum(loss * batch.terms for loss, batch in zip(losses, batches, strict=True)) / max(terms, 1)
