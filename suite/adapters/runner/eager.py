"""A `TestParallelDyGraphRunnerBase`, under the built-in eager strategies."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import paddle
from paddle import nn

from suite.adapters.runner.problem import RunnerFile
from suite.case import Case
from suite.errors import UnsupportedError
from suite.record import Promise
from suite.reference.replay import EagerModel
from suite.strategies.data_parallel import DataParallel
from suite.strategies.sync_batch_norm import SyncBatchNorm
from suite.training import precision
from suite.training.problem import Batch
from suite.training.strategy import Strategy
from suite.training.tensors import Named


class EagerFile(RunnerFile):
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

        paddle.to_tensor = widened if wide else to_tensor
        try:
            with precision.default_dtype("float64" if wide else "float32"):
                yield wide
        finally:
            paddle.to_tensor = to_tensor

    def strategy(self) -> Strategy:
        strategy = super().strategy()
        if isinstance(strategy, SyncBatchNorm):  # the file has chosen its own norms
            strategy = DataParallel(self)
        if isinstance(strategy, DataParallel):
            strategy.find_unused_parameters = True  # upstream sets this in a second file, which is not read
        return strategy

    def qualify(self, promise: Promise) -> Promise:
        if any(isinstance(layer, nn.SyncBatchNorm) for layer in self.seeded()[0].sublayers(include_self=True)):
            shims = (*promise.shims, "sync_batch_norm")
            promise = replace(promise, reference="global_batch", shared_buffers=True, shims=shims)
        elif self.case.strategy.name == "sync_batch_norm":
            raise UnsupportedError("The file's model has no SyncBatchNorm.")
        return super().qualify(promise)

    def plain_model(self, dtype: str) -> EagerModel:
        nn.SyncBatchNorm.forward = _norm_alone
        return Rewinding(self, dtype)


def _norm_alone(layer: nn.SyncBatchNorm, x: paddle.Tensor) -> paddle.Tensor:
    """One process holds the whole batch, so there is nothing to synchronise."""
    options = {"momentum": layer._momentum, "epsilon": layer._epsilon, "data_format": layer._data_format}
    return nn.functional.batch_norm(
        x, layer._mean, layer._variance, layer.weight, layer.bias, layer.training, **options
    )


class Rewinding(EagerModel):
    """Files count their forward passes to choose a branch. Each shard must find the count that its rank had."""

    def __init__(self, problem: EagerFile, dtype: str) -> None:
        super().__init__(problem, dtype)
        self._owners = [problem.runner, *self._network.sublayers(include_self=True)]
        self._initial = self._counters()
        self._left: dict[int, list[dict[str, Any]]] = {}
        """What each shard left behind, by its first sample."""

    def _counters(self) -> list[dict[str, Any]]:
        return [
            {name: value for name, value in vars(o).items() if type(value) in (int, float, bool)} for o in self._owners
        ]

    def backward(self, batches: list[Batch], loss_scale: float) -> tuple[list[float], Named]:
        first, size = batches[0].ids[0], len(self._problem.ids(0))
        for owner, counters in zip(self._owners, self._left.get(first - size, self._initial), strict=True):
            vars(owner).update(counters)
        result = super().backward(batches, loss_scale)
        self._left[first] = self._counters()
        self._left.pop(first - 2 * size, None)
        return result
