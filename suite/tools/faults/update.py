"""Faults in the optimizer's step, and in the state that it keeps."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle
from paddle.distributed.fleet import meta_parallel
from paddle.distributed.fleet.utils import sequence_parallel_utils

from suite.programs.strategies.eager import Eager
from suite.tools.faults.base import SCALER, Fault, after, around


class SkippedUpdate(Fault):
    needs = Eager

    def inject(self) -> None:
        @around(paddle.optimizer.Optimizer, "_create_optimization_pass")
        def _(update: Any, *arguments: Any, **options: Any) -> Any:
            return None if self.here_and_now else update(*arguments, **options)


class LoneOverflow(Fault):
    """One rank's loss scaler finds an overflow that the others do not."""

    needs = Eager

    def inject(self) -> None:
        @around(paddle.amp.AmpScaler, "_unscale")
        def _(unscale: Any, scaler: Any, optimizer: Any) -> None:
            unscale(scaler, optimizer)
            if self.here_and_now:
                scaler._found_inf = paddle.ones([1], "bool")


class SchedulerPerRank(Fault):
    def inject(self) -> None:
        @around(paddle.optimizer.lr.LRScheduler, "step")
        def _(step: Any, scheduler: Any) -> None:
            # The extra steps at the end of one update first show in the next.
            for _ in range(self.reporter.case.world_size if self.reporter.step >= max(self.step - 1, 0) else 1):
                step(scheduler)


@dataclass
class FlippedBit(Fault):
    """The least significant bit of one element."""

    tensor: str = ""
    needs = Eager

    def inject(self) -> None:
        @after(SCALER, "update")
        def flip() -> None:
            if self.here_and_now:
                values = self.weight(self.tensor).numpy()
                values.reshape(-1).view(np.uint8)[0] ^= 1
                self.weight(self.tensor).set_value(values)


@dataclass
class NotANumber(Fault):
    infinite: bool = False
    needs = Eager

    def inject(self) -> None:
        @around(self.program.workload, "loss")
        def _(loss: Any, *arguments: Any) -> Any:
            poison = float("inf" if self.infinite else "nan")
            return loss(*arguments) * poison if self.here_and_now else loss(*arguments)


@dataclass
class WrongLayer(Fault):
    """Every linear or convolutional layer computes something else on the ranks than in the reference."""

    bend: float = 0.01
    """Not a plain factor, which a norm after the layer would undo."""

    def inject(self) -> None:
        cut = meta_parallel.ColumnParallelLinear, sequence_parallel_utils.ColumnSequenceParallelLinear
        for layer in paddle.nn.Linear, paddle.nn.Conv2D, *cut:

            @around(layer, "forward")
            def _(forward: Any, own: Any, x: Any) -> Any:
                y = forward(own, x)
                return y + paddle.scale(y * y, self.bend)
