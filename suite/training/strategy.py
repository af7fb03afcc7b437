"""The interface between the step loop and a way of training."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from suite.case import Case
from suite.errors import UnsupportedError
from suite.record import Place, Promise
from suite.training.problem import Batch, Problem
from suite.training.tensors import Named, Tensors
from suite.training.workloads import WorkloadProblem

if TYPE_CHECKING:
    from suite.training.loop import Loop


@dataclass
class Outcome:
    """What a step produced."""

    loss: float | None
    tensors: Tensors = field(default_factory=dict)
    """When verifying: the gradients that the optimizer was given, before clipping, and the learning rate."""
    overflow: bool = False
    loss_scale: float = 1.0
    metrics: dict[str, float] = field(default_factory=dict)
    description: Any = None
    """What else the reference needs to repeat the update: sparse gradients, or a script's optimizers."""


@dataclass
class Strategy(ABC):
    """One instance lives on each rank. A subclass's dataclass fields are the keys of its YAML file."""

    problem: Problem

    def __post_init__(self) -> None:
        self.case: Case = self.problem.case
        self.place = Place()
        self.axes: dict[str, int] = {}
        """The weights of which this rank holds only slice `place.mp`, and the axis along which they are cut.

        It counts from the last, since some optimizer state has more axes in front.
        """

    def promise(self) -> Promise:
        """What the reference may assume, and the shims needed on CPU. Runs before any rank starts.

        Raises UnsupportedError, or UsageError for options that are wrong whatever the build.
        """
        return Promise()

    @abstractmethod
    def start(self, loop: Loop) -> None:
        """Join the process group, build the model and wrap it."""

    @abstractmethod
    def step(self, batches: list[Batch], loop: Loop) -> Outcome:
        """Forward, backward and one update."""

    @abstractmethod
    def tensors(self) -> Tensors:
        """The weights, buffers and optimizer state that this rank holds, named as the whole model names them."""

    @abstractmethod
    def checkpoint(self) -> bytes:
        """All that this rank needs to go on from here."""

    @abstractmethod
    def restore(self, checkpoint: bytes) -> None: ...

    def train(self, loop: Loop) -> None:
        """Override where Paddle's machinery owns the loop."""
        for step in loop.steps:
            batches = self.shard(step)
            loop.begin(step)
            loop.end(self.step(batches, loop), batches)

    def shard(self, step: int) -> list[Batch]:
        return self.problem.shard(step, self.place.dp)

    def evaluate(self, loop: Loop) -> Named:
        """Results on the test batch. A name's last word says what it is: `prediction`, `loss` or `accuracy`."""
        return {}

    def workload_problem(self) -> WorkloadProblem:
        """For strategies that take the network and the loss apart."""
        if not isinstance(self.problem, WorkloadProblem):
            raise UnsupportedError(f"model={self.case.model.name} fixes how its step is taken.")
        return self.problem

    def apart(self, weights: Named, distance: int) -> Named:
        """Start away from the root rank's weights, so that a missing broadcast shows."""
        if not distance:
            return weights
        return {name: (array + np.float32(0.01 * distance)).astype(array.dtype) for name, array in weights.items()}
