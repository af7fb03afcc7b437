"""Faults in how data-parallel ranks share weights, data and gradients."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import paddle
import paddle.distributed as dist

from suite.capture import layers
from suite.devices.kinds import VIRTUAL
from suite.errors import UnsupportedError
from suite.patches import Patches
from suite.programs.program import Program, Strategy
from suite.programs.strategies.data_parallel import DataParallel, SyncBatchNorm
from suite.programs.strategies.eager import Eager
from suite.shims import batch_norm
from suite.tools.faults.base import INJECTED, SCALER, Fault, after, around, before, put
from suite.workloads.base import Batch


def _exchanging(decide: Callable[[bool], bool]) -> None:
    """Overrule whether `DataParallel` exchanges the gradients of each forward pass."""

    @around(paddle.DataParallel, "forward")
    def _(forward: Any, wrapper: Any, /, *inputs: Any, **options: Any) -> Any:
        with Patches(INJECTED) as patches:
            patches.set(wrapper, "grad_need_sync", decide(wrapper.grad_need_sync))
            return forward(wrapper, *inputs, **options)


class Summed(Fault):
    needs = Eager

    def inject(self) -> None:
        @after(paddle.Tensor, "backward")
        def undo_the_mean() -> None:
            exchanged = all(each.grad_need_sync for each in self.program.watch.inventory.layers(paddle.DataParallel))
            for parameter in self.named.values() if self.begun and exchanged else ():
                if parameter.grad is not None:
                    parameter.grad = parameter.grad.detach() * self.reporter.case.mesh.shards


@dataclass
class ScaledGradient(Fault):
    factor: float = 1.0
    tensor: str = ""
    needs = Eager

    def inject(self) -> None:
        @before(SCALER, "step")
        def scale() -> None:
            if self.begun:
                self.weight(self.tensor).grad = self.weight(self.tensor).grad.detach() * self.factor


@dataclass
class LeftOut(Fault):
    tensor: str = ""
    needs = DataParallel

    def inject(self) -> None:
        @around(paddle.DataParallel, "init_reducer")
        def hide_from_the_reducer(init_reducer: Any, wrapper: Any) -> None:
            self.weight(self.tensor, layers.parameters(wrapper._layers)).no_sync = True
            init_reducer(wrapper)


class Bypassed(Fault):
    needs = DataParallel

    def inject(self) -> None:
        @self.once_begun(paddle.DataParallel, "forward")
        def _(forward: Any, wrapper: Any, /, *inputs: Any, **options: Any) -> Any:
            return wrapper._layers(*inputs, **options)


class MissingWait(Fault):
    """Gradients are exchanged by hand without blocking, and the optimizer does not wait for them."""

    needs = DataParallel

    def admit(self, program: Program) -> None:
        super().admit(program)
        if program.case.device != VIRTUAL:
            raise UnsupportedError(f"Only device={VIRTUAL} shows a missing wait every time.")

    def inject(self) -> None:
        _exchanging(lambda last: last and not self.begun)

        @before(SCALER, "step")
        def exchange() -> None:
            for parameter in self.named.values() if self.begun else ():
                dist.all_reduce(parameter.grad, dist.ReduceOp.AVG, sync_op=False)


class NoBroadcast(Fault):
    needs = DataParallel

    def inject(self) -> None:
        put(dist.parallel, "sync_params_buffers", lambda *arguments, **options: None)


class SameSamples(Fault):
    needs = Strategy

    def inject(self) -> None:
        @around(self.program.workload, "shard")
        def _(shard: Any, step: int, number: int) -> list[Batch]:
            return shard(step, 0 if step >= self.step else number)


class LateMicroBatch(Fault):
    needs = DataParallel

    def inject(self) -> None:
        _exchanging(lambda last: last != self.begun)


class MeanOfMeans(Fault):
    needs = Strategy

    def inject(self) -> None:
        @around(self.program.workload, "shard")
        def weigh_equally(shard: Any, step: int, number: int) -> list[Batch]:
            batches = shard(step, number)
            return [replace(batch, scale=1 / len(batches)) for batch in batches] if step >= self.step else batches


class HalfSumOverflows(Fault):
    """The gradients' mean fits in float16, and their sum does not."""

    needs = DataParallel

    def inject(self) -> None:
        _exchanging(lambda last: last and not self.begun)

        @before(SCALER, "step")
        def sum_then_divide() -> None:
            for parameter in self.named.values() if self.begun else ():
                parts: list[paddle.Tensor] = []
                dist.all_gather(parts, parameter.grad.astype("float16"))
                total = sum(part.numpy() for part in parts)
                parameter.grad = paddle.to_tensor(total / len(parts)).astype(parameter.dtype)


class LocalBatchNorm(Fault):
    needs = SyncBatchNorm

    def inject(self) -> None:
        put(paddle.nn.SyncBatchNorm, "convert_sync_batchnorm", lambda network: network)


class UnweightedBatchNorm(Fault):
    """Each rank's statistics count the same, whatever the size of its shard."""

    needs = SyncBatchNorm

    def inject(self) -> None:
        batch_norm.sync_batch_norm(Patches(INJECTED))  # over the shim that mends just this
