"""Faults in how data-parallel ranks share weights, data and gradients."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import paddle
import paddle.distributed as dist

from suite.compat import kernels
from suite.faults.base import Fault, after, around, before
from suite.strategies.data_parallel import DataParallel
from suite.strategies.eager import Eager
from suite.strategies.sync_batch_norm import SyncBatchNorm
from suite.training.problem import Batch


@dataclass
class Summed(Fault):
    needs = Eager

    def inject(self) -> None:
        @after(paddle.Tensor, "backward")
        def undo_the_mean() -> None:
            exchanged = getattr(self.strategy.model, "grad_need_sync", True)
            for parameter in self.strategy.named.values() if self.begun and exchanged else ():
                if parameter.grad is not None:
                    parameter.grad = parameter.grad.detach() * self.loop.case.mesh.dp


@dataclass
class ScaledGradient(Fault):
    factor: float = 1.0
    tensor: str = ""
    needs = Eager

    def inject(self) -> None:
        @before(self.strategy, "update")
        def scale() -> None:
            if self.begun:
                self.weight(self.tensor).grad = self.weight(self.tensor).grad.detach() * self.factor


@dataclass
class LeftOut(Fault):
    tensor: str = ""
    needs = DataParallel

    def inject(self) -> None:
        @before(paddle.DataParallel, "init_reducer")
        def hide_from_the_reducer() -> None:
            self.weight(self.tensor).no_sync = True


@dataclass
class Bypassed(Fault):
    needs = DataParallel

    def inject(self) -> None:
        @around(paddle.DataParallel, "forward")
        def _(forward: Any, wrapper: Any, *inputs: Any) -> Any:
            return wrapper._layers(*inputs) if self.begun else forward(wrapper, *inputs)


@dataclass
class NoBroadcast(Fault):
    needs = DataParallel

    def inject(self) -> None:
        dist.parallel.sync_params_buffers = lambda *arguments, **options: None


@dataclass
class SameSamples(Fault):
    def inject(self) -> None:
        @around(self.strategy.problem, "shard")
        def _(shard: Any, step: int, number: int) -> list[Batch]:
            return shard(step, 0 if step >= self.step else number)


@dataclass
class LateMicroBatch(Fault):
    needs = DataParallel

    def inject(self) -> None:
        @around(self.strategy, "accumulate")
        def exchange_one_early(accumulate: Any, batch: Batch, last: bool, loop: Any) -> Any:
            return accumulate(batch, last != self.begun, loop)


@dataclass
class MeanOfMeans(Fault):
    def inject(self) -> None:
        @around(self.strategy.problem, "shard")
        def weigh_equally(shard: Any, step: int, number: int) -> list[Batch]:
            batches = shard(step, number)
            return [replace(batch, scale=1 / len(batches)) for batch in batches] if step >= self.step else batches


@dataclass
class HalfSumOverflows(Fault):
    """The gradients' mean fits in float16, and their sum does not."""

    needs = DataParallel

    def inject(self) -> None:
        @around(self.strategy, "accumulate")
        def keep_local(accumulate: Any, batch: Batch, last: bool, loop: Any) -> Any:
            return accumulate(batch, last and not self.begun, loop)

        @before(self.strategy, "update")
        def sum_then_divide() -> None:
            for parameter in self.strategy.named.values() if self.begun else ():
                parts: list[paddle.Tensor] = []
                dist.all_gather(parts, parameter.grad.astype("float16"))
                total = sum(part.numpy() for part in parts)
                parameter.grad = paddle.to_tensor(total / len(parts)).astype(parameter.dtype)


@dataclass
class LocalBatchNorm(Fault):
    needs = SyncBatchNorm

    def inject(self) -> None:
        paddle.nn.SyncBatchNorm.convert_sync_batchnorm = lambda network: network


@dataclass
class UnweightedBatchNorm(Fault):
    """Each rank's statistics count the same, whatever the size of its shard."""

    needs = SyncBatchNorm

    def inject(self) -> None:
        def mean_of_means(x: paddle.Tensor, axes: list[int]) -> paddle.Tensor:
            return kernels.SumOverRanks.apply(x.mean(axes, keepdim=True)) / dist.get_world_size()

        kernels.sync_batch_norm()  # on GPU too, where the real kernel cannot be reached into
        setattr(kernels, "global_mean", mean_of_means)  # noqa: B010
