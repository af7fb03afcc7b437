"""`paddle.DataParallel`."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from typing import Any

import paddle
import paddle.distributed as dist

from suite.record import Place
from suite.strategies.eager import Eager
from suite.training.loop import Loop


@dataclass
class DataParallel(Eager):
    find_unused_parameters: bool = False

    def distribute(self, loop: Loop) -> None:
        dist.init_parallel_env()
        self.place = Place(dp=dist.get_rank())
        self.start_apart(self.place.dp)
        if loop.profiling:
            # These fire before the reducer's hooks, and so tell a rank's own work from its wait for the others.
            for parameter in self.named.values():
                if not parameter.stop_gradient:
                    parameter._register_backward_hook(lambda: loop.clock.gradient_ready())
        self.model = paddle.DataParallel(self.network, find_unused_parameters=self.find_unused_parameters)

    def no_exchange(self) -> contextlib.AbstractContextManager[Any]:
        return self.model.no_sync()
