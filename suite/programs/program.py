"""What the suite asks of a program."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from suite.capture.reporter import Reporter, StepResult
from suite.errors import UnsupportedError, UsageError
from suite.reference.base import Connections
from suite.reference.loop import Reference
from suite.reference.model.reference import Accompanied, ModelReference
from suite.schema.case import Case
from suite.schema.record import Method, Setup
from suite.trace.arrays import Named
from suite.workloads.base import Batch, BoundWorkload, mean_loss
from suite.workloads.model import ModelWorkload


class Program(ABC):
    """One instance lives on each rank, and one in each process that inspects or repeats the case."""

    case: Case
    reshards: ClassVar[bool] = False
    """Whether it can resume on another number of ranks."""

    @abstractmethod
    def inspect(self) -> Setup:
        """What the reference may assume, and the shims needed. Runs before any rank starts.

        Raises UnsupportedError, or UsageError for options that are wrong whatever the build.
        """

    @abstractmethod
    def run(self, reporter: Reporter) -> None:
        """Train, on a rank."""

    @abstractmethod
    def reference(self, connections: Connections) -> Reference:
        """What repeats the run's steps, in a process that is alone."""

    def input_shape(self) -> tuple[int, ...]:
        """Of one sample, so that real data can be cut to it. Empty where the program brings its own data."""
        return ()


@dataclass
class Strategy(Program):
    """A way to train any workload. A subclass's dataclass fields are the keys of its YAML file."""

    workload: BoundWorkload

    def __post_init__(self) -> None:
        self.case = self.workload.case

    def inspect(self) -> Setup:
        self.workload.examine()
        setup, wanted = self.workload.qualify(self.setup()), self.case.verify.reference
        mode = self.workload.reference if wanted == "auto" else wanted
        if mode not in ("per_shard", "global_batch", "none"):
            raise UsageError(f"The model's reference must be per_shard, global_batch or none, not {mode!r}.")
        if mode != "per_shard":
            setup = replace(setup, reference=replace(setup.reference, mode=mode))  # type: ignore[arg-type]
        if setup.reference.mode == "global_batch" or self.case.verify.device == "cpu":
            inexact = replace(setup.arithmetic, same=False)
            return replace(setup, arithmetic=inexact, reference=self.unseeded(setup.reference))
        return setup

    def unseeded(self, method: Method) -> Method:
        """For a reference in which one seed gives other masks: it cuts its passes otherwise, or has another device."""
        return replace(method, dropout=False)

    @abstractmethod
    def setup(self) -> Setup:
        """The strategy's own part of `inspect`."""

    def reference(self, connections: Connections) -> Reference:
        kind = Accompanied if connections.setup.reference.perturbed_in_step else ModelReference
        return kind(self.workload, connections)

    def input_shape(self) -> tuple[int, ...]:
        return self.workload.input_shape()

    def model_workload(self) -> ModelWorkload:
        """For strategies that take the network and the loss apart."""
        if not isinstance(self.workload, ModelWorkload):
            raise UnsupportedError(f"model={self.case.model.name} fixes how its step is taken.")
        return self.workload


def scored(result: StepResult, batches: Sequence[Batch], losses: Sequence[float], inputs: str) -> StepResult:
    """Add what the rank read, and the mean of its losses if it has any."""
    result.loss = mean_loss(losses, batches) if losses else None
    result.terms = sum(batch.terms for batch in batches) or 1
    result.samples = tuple(sample for batch in batches for sample in batch.ids)
    result.inputs = inputs
    return result


def apart(weights: Named, distance: int) -> Named:
    """Start away from the root rank's weights, so that a missing broadcast shows."""
    if not distance:
        return weights
    return {name: (array + np.float32(0.01 * distance)).astype(array.dtype) for name, array in weights.items()}
