"""Static fleet with `FP16AllReduceOptimizer`: gradients cross the wire as float16."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from paddle.distributed import fleet

from suite.errors import UnsupportedError
from suite.programs.static_fleet import StaticFleet
from suite.record import Setup


@dataclass
class Fp16AllReduce(StaticFleet):
    def setup(self) -> Setup:
        if self.case.precision == "fp64":
            raise UnsupportedError("FP16AllReduceOptimizer casts only float32 gradients, so fp64 would test nothing.")
        if self.case.passes > 1 or self.recompute:
            raise UnsupportedError("Gradient merge and recompute go round FP16AllReduceOptimizer, so no cast is made.")
        setup = super().setup()
        return replace(setup, arithmetic=replace(setup.arithmetic, wire="fp16"), shims=(*setup.shims, "gloo_fp16_sum"))

    def wrap(self, inner: Any) -> Any:
        return fleet.meta_optimizers.FP16AllReduceOptimizer(inner)

    def options(self) -> list[str]:
        return ["fp16_allreduce"] if self.case.world_size > 1 else []
