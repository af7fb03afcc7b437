"""What the strategies that go through eager fleet share."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import paddle.distributed as dist
from paddle.distributed import fleet

from suite.strategies.eager import Eager
from suite.training import layers
from suite.training.loop import Loop
from suite.training.tensors import Named


@dataclass
class FleetEager(Eager):
    def join(self, strategy: Any) -> Any:
        """Return fleet's groups."""
        dist.init_parallel_env()  # or fleet.init assumes NCCL
        fleet.init(is_collective=True, strategy=strategy)
        return fleet.get_hybrid_communicate_group()

    def hand_over(self, network: Any) -> None:
        self.model, self.optimizer = fleet.distributed_model(network), fleet.distributed_optimizer(self.inner)
        if self.scaler:
            self.scaler = fleet.distributed_scaler(self.scaler)

    def no_exchange(self) -> contextlib.AbstractContextManager[Any]:
        # Of fleet's wrappers, only plain data parallelism has this switch. The rest need none.
        return self.model.no_sync() if hasattr(type(self.model), "no_sync") else contextlib.nullcontext()

    def reduced(self) -> Named:
        """The gradients that this rank holds once they are reduced."""
        return layers.gradients(self.named)

    @contextlib.contextmanager
    def capture(self, loop: Loop) -> Iterator[Named]:
        """Fleet reduces, clips and updates in one call. Read the gradients as the inner optimizer receives them."""
        gradients: Named = {}
        apply = self.inner._apply_optimize

        def read_then_apply(*arguments: Any, **options: Any) -> Any:
            with loop.clock.paused():
                gradients.update(self.reduced())
            return apply(*arguments, **options)

        self.inner._apply_optimize = read_then_apply
        try:
            yield gradients
        finally:
            self.inner._apply_optimize = apply
