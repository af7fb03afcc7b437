"""Faults of sharding, tensor parallelism and pipelines."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from paddle.distributed.fleet import meta_parallel
from paddle.distributed.fleet.layers.mpu import mp_ops
from paddle.distributed.fleet.meta_optimizers.dygraph_optimizer import (
    dygraph_sharding_optimizer,
    hybrid_parallel_optimizer,
)

from suite.faults.base import Fault, around
from suite.strategies.fleet_eager import FleetEager
from suite.strategies.hybrid import Hybrid
from suite.strategies.sharding import Sharding


@dataclass
class LocalNormClip(Fault):
    needs = FleetEager

    def inject(self) -> None:
        @around(hybrid_parallel_optimizer.HybridParallelClipGrad, "_global_norm")
        def _(add_up: Any, *arguments: Any) -> None:
            if not self.begun:
                add_up(*arguments)


@dataclass
class WrongOwner(Fault):
    """Each rank updates its neighbour's shard, from gradients that were reduced to that neighbour."""

    needs = Sharding

    def inject(self) -> None:
        @around(dygraph_sharding_optimizer.DygraphShardingOptimizer, "step")
        def _(step: Any, optimizer: Any) -> None:
            shards = optimizer._rank2params
            if self.begun:
                optimizer._rank2params = {rank: shards[(rank + 1) % len(shards)] for rank in shards}
            step(optimizer)
            optimizer._rank2params = shards


@dataclass
class RowNotReduced(Fault):
    needs = Hybrid

    def inject(self) -> None:
        @around(meta_parallel.RowParallelLinear, "forward")
        def _(forward: Any, layer: Any, x: Any) -> Any:
            reduce = mp_ops._mp_allreduce
            if self.begun:
                mp_ops._mp_allreduce = lambda partial, *arguments, **options: partial
            try:
                return forward(layer, x)
            finally:
                mp_ops._mp_allreduce = reduce


@dataclass
class DroppedMicroBatch(Fault):
    """The last one's loss is reported, and adds nothing to the gradients."""

    needs = Hybrid

    def inject(self) -> None:
        calls = 0

        @around(self.strategy, "micro_loss")
        def _(micro_loss: Any, output: Any, label: Any) -> Any:
            nonlocal calls
            calls += 1
            return micro_loss(output, label) * (0 if self.begun and calls % self.loop.case.pieces == 0 else 1)


@dataclass
class UntiedWeights(Fault):
    needs = Hybrid

    def inject(self) -> None:
        @around(meta_parallel.PipelineLayer, "allreduce_shared_weight_gradients")
        def _(reduce: Any, pipeline: Any) -> None:
            if not self.begun:
                reduce(pipeline)
