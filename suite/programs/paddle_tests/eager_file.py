"""A `TestParallelDyGraphRunnerBase`, under the built-in eager strategies."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import paddle
from paddle import nn

from suite.capture import collectives
from suite.errors import UnsupportedError
from suite.patches import Patches
from suite.programs.paddle_tests import outside
from suite.programs.paddle_tests.runner_file import RunnerFile
from suite.programs.program import Strategy
from suite.programs.strategies.data_parallel import DataParallel, SyncBatchNorm, synchronised
from suite.schema.case import Case
from suite.schema.record import Setup
from suite.trace.arrays import Named
from suite.workloads import components, precision
from suite.workloads.base import Batch
from suite.workloads.network import EagerModel, EagerWorkload


class EagerFile(RunnerFile, EagerWorkload):
    def __init__(self, case: Case, runner: Any, made_up: set[str]) -> None:
        super().__init__(case, runner, made_up)
        self._reader: Any = None
        self._own_dtype = paddle.get_default_dtype()

    def build(self) -> tuple[nn.Layer, Any]:
        with self._precision() as wide:
            network, reader, optimizer = self.runner.get_model()
        self._reader = self._reader or reader
        if wide and any(parameter.dtype == paddle.float32 for parameter in network.parameters()):
            network.to(dtype="float64")
        return network, optimizer

    def reader(self, test: bool) -> Any:
        if self._reader is None:
            self.seeded()
        return self._reader

    def loss(self, model: nn.Layer, optimizer: Any, batch: Batch) -> paddle.Tensor:
        with self._precision(), precision.autocast(self.case):
            return self.runner.run_one_loop(model, optimizer, copy.deepcopy(batch.inputs))  # it may write to them

    @contextlib.contextmanager
    def _precision(self) -> Iterator[bool]:
        """Files cast their data to float32 themselves, so float64 must widen it on its way into Paddle."""
        wide, to_tensor = "float64" in (self._own_dtype, paddle.get_default_dtype()), paddle.to_tensor

        def widened(*arguments: Any, **options: Any) -> paddle.Tensor:
            tensor = to_tensor(*arguments, **options)
            return tensor.astype("float64") if tensor.dtype == paddle.float32 else tensor

        with Patches("float64 inputs") as patches, precision.default_dtype("float64" if wide else "float32"):
            if wide:
                patches.set(paddle, "to_tensor", widened)
            yield wide

    def strategy(self) -> Strategy:
        strategy = components.build("strategy", self.case.strategy, self)
        if isinstance(strategy, SyncBatchNorm):  # the file has chosen its own norms
            strategy = DataParallel(self)
        if isinstance(strategy, DataParallel):
            strategy.find_unused_parameters = True  # upstream sets this in a second file, which is not read
        return strategy

    def qualify(self, setup: Setup) -> Setup:
        if any(isinstance(layer, nn.SyncBatchNorm) for layer in self.seeded()[0].sublayers(include_self=True)):
            setup = synchronised(setup)
        elif self.case.strategy.name == "sync_batch_norm":
            raise UnsupportedError("The file's model has no SyncBatchNorm.")
        if "new_group" in outside.opened and "gloo_groups" not in setup.shims:
            setup = replace(setup, shims=(*setup.shims, "gloo_groups"))
        return super().qualify(setup)

    def plain_model(self, dtype: str) -> EagerModel:
        Patches("a world of one").set(nn.SyncBatchNorm, "forward", collectives.norm_alone)
        return Rewinding(self, dtype)


class Rewinding(EagerModel):
    """Files count their forward passes to choose a branch. Each shard must find the count that its rank had."""

    def __init__(self, workload: EagerFile, dtype: str) -> None:
        super().__init__(workload, dtype)
        self._owners = [workload.runner, *self._network.sublayers(include_self=True)]
        self._initial = self._counters()
        self._left: dict[int, list[dict[str, Any]]] = {}
        """What each shard left behind, by its first sample."""

    def _counters(self) -> list[dict[str, Any]]:
        return [
            {name: value for name, value in vars(o).items() if type(value) in (int, float, bool)} for o in self._owners
        ]

    def backward(self, batches: list[Batch], loss_scale: float) -> tuple[list[float], Named]:
        first, size = batches[0].ids[0], len(self._workload.ids(0))
        for owner, counters in zip(self._owners, self._left.get(first - size, self._initial), strict=True):
            vars(owner).update(counters)
        result = super().backward(batches, loss_scale)
        self._left[first] = self._counters()
        self._left.pop(first - 2 * size, None)
        return result
