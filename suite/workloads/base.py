"""A case's model, optimizer and data, as both the ranks and the reference see them."""

from __future__ import annotations

import copy
import pickle
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from suite.schema.case import Case
from suite.schema.record import Setup
from suite.trace import nests
from suite.trace.arrays import Named, Tensors
from suite.trace.digests import digest
from suite.trace.kinds import Kind
from suite.trace.steps import Sparse
from suite.workloads import seeding

SMALL_WEIGHTS, SMALL_BATCH = 2_000_000, 100_000


@dataclass(frozen=True)
class Batch:
    """What one forward pass takes. Inputs and labels are nests of arrays."""

    ids: tuple[int, ...]
    inputs: Any
    labels: Any
    terms: int
    scale: float = 1.0
    """Multiplies the batch's mean loss, so that the ranks' mean gradient is that of the global batch."""


class PlainModel(Protocol):
    """The whole model and its optimizer in one process, behind the few calls that the reference needs."""

    optimizer: Any

    def load(self, arrays: Named) -> None: ...

    def read(self, kind: Kind) -> Named: ...

    def backward(self, batches: list[Batch], loss_scale: float) -> tuple[list[float], Named]:
        """The batches' losses, and their accumulated gradients."""

    def update(self, gradients: Named, sparse: Sparse) -> None: ...

    def state(self) -> Tensors: ...

    def predict(self, batch: Batch) -> Named:
        """`prediction`, `loss` and perhaps `accuracy`, in evaluation mode."""


class BoundWorkload(ABC):
    reference = "per_shard"
    ragged = False
    """Samples differ in how many terms they add to the loss."""
    weights: int | None = None
    """How many the network has, where the inspector has counted them."""

    def __init__(self, case: Case) -> None:
        self.case = case

    @abstractmethod
    def plain_model(self, dtype: str) -> PlainModel: ...

    @abstractmethod
    def batch(self, ids: Sequence[int], test: bool = False) -> Batch:
        """The samples at these positions of the stream."""

    def varied(self, **settings: Any) -> BoundWorkload:
        """The same model and data, under other settings."""
        other = copy.copy(self)
        other.case = replace(self.case, **settings)
        return other

    def examine(self) -> None:  # noqa: B027
        """Refuse what would only fail later, and less clearly. Runs before any rank starts."""

    def qualify(self, setup: Setup) -> Setup:
        """The strategy's setup, with what only the workload knows."""
        return setup

    def input_shape(self) -> tuple[int, ...]:
        """Of one sample, so that real data can be cut to it. Empty where the workload brings its own data."""
        return ()

    def input_size(self) -> int:
        """How many numbers one sample's input has, where that is known."""
        return 1

    def is_small(self, weights: int | None = None) -> bool:
        """Whether a few more models and passes cost next to nothing. False if the number of weights is not known."""
        weights, inputs = self.weights if weights is None else weights, self.input_size() * len(self.ids(0))
        return weights is not None and weights <= SMALL_WEIGHTS and inputs <= SMALL_BATCH

    def ids(self, step: int) -> range:
        """The global batch."""
        return range(step * self.case.batch_size, (step + 1) * self.case.batch_size)

    def shard(self, step: int, number: int | None) -> list[Batch]:
        """A shard's micro-batches. With no number, each of them joined across the shards."""
        ids, count = self.ids(step), self.case.mesh.shards
        total = self.batch(ids).terms if self.ragged else len(ids)
        shards = [ids[shard::count] for shard in (range(count) if number is None else [number])]
        parts = zip(*(np.array_split(np.array(shard), self.case.passes) for shard in shards), strict=True)
        batches = self.micro_batches([np.concatenate(part).tolist() for part in parts])
        weight = self.case.loss_factor * (1 if number is None else count)
        return [replace(batch, scale=weight * batch.terms / total) for batch in batches]

    def micro_batches(self, ids: list[list[int]]) -> list[Batch]:
        return list(map(self.batch, ids))

    def reseed(self, batch: Batch) -> int:
        """Make a forward pass draw the same dropout masks wherever it runs. Gives the seed."""
        return seeding.seed_all(self.case.seed, 1, batch.ids[0])


def mean_loss(losses: Sequence[float], batches: Sequence[Batch]) -> float:
    terms = sum(batch.terms for batch in batches)
    return sum(loss * batch.terms for loss, batch in zip(losses, batches, strict=True)) / max(terms, 1)


def fed(batches: Sequence[Batch]) -> str:
    """A digest of what the model is given."""
    parts = nests.leaves([(batch.inputs, batch.labels) for batch in batches])
    return digest(*(p if isinstance(p, np.ndarray) else np.frombuffer(pickle.dumps(p), np.uint8) for p in parts))
