"""Faults of sharding, tensor parallelism, pipelines and expert parallelism."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import paddle
from paddle.distributed.fleet import meta_parallel
from paddle.distributed.fleet.layers.mpu import mp_ops
from paddle.distributed.fleet.meta_optimizers.dygraph_optimizer import (
    dygraph_sharding_optimizer,
    hybrid_parallel_optimizer,
)
from paddle.distributed.fleet.utils import sequence_parallel_utils

from suite.errors import UnsupportedError
from suite.patches import Patches
from suite.programs.program import Program
from suite.programs.strategies.expert_parallel import ExpertParallel
from suite.programs.strategies.hybrid import Hybrid
from suite.programs.strategies.sequence_parallel import SequenceParallel
from suite.programs.strategies.sharding import Sharding
from suite.tools.faults.base import INJECTED, Fault, before


class LocalNormClip(Fault):
    needs = Hybrid, Sharding

    def inject(self) -> None:
        self.once_begun(hybrid_parallel_optimizer.HybridParallelClipGrad, "_global_norm")(lambda *arguments: None)


class WrongOwner(Fault):
    """Each rank updates its neighbour's shard, from gradients that were reduced to that neighbour."""

    needs = Sharding

    def inject(self) -> None:
        @self.once_begun(dygraph_sharding_optimizer.DygraphShardingOptimizer, "step")
        def _(step: Any, optimizer: Any) -> None:
            shards = optimizer._rank2params
            optimizer._rank2params = {rank: shards[(rank + 1) % len(shards)] for rank in shards}
            step(optimizer)
            optimizer._rank2params = shards


class RowNotReduced(Fault):
    needs = Hybrid

    def inject(self) -> None:
        @self.once_begun(meta_parallel.RowParallelLinear, "forward")
        def _(forward: Any, layer: Any, x: Any) -> Any:
            with Patches(INJECTED) as patches:
                patches.set(mp_ops, "_mp_allreduce", lambda partial, *arguments, **options: partial)
                return forward(layer, x)


class DroppedMicroBatch(Fault):
    """The last one's loss is reported, and adds nothing to the gradients."""

    needs = Hybrid

    def inject(self) -> None:
        @self.once_begun(self.program, "micro_loss")
        def _(micro_loss: Any, output: Any, label: Any) -> Any:
            return micro_loss(output, label) * (0 if len(self.program.losses) == self.reporter.case.passes else 1)


class UntiedWeights(Fault):
    needs = Hybrid

    def inject(self) -> None:
        self.once_begun(meta_parallel.PipelineLayer, "allreduce_shared_weight_gradients")(lambda *arguments: None)


class DriftingReplicas(Fault):
    """One tensor-parallel rank rounds the gradient of a weight that all hold whole otherwise than the rest."""

    needs = Hybrid

    def inject(self) -> None:
        @before(hybrid_parallel_optimizer.HybridParallelOptimizer, "step")
        def _() -> None:
            if self.begun and self.here:
                with paddle.no_grad():
                    next(each for each in self.named.values() if not each.is_distributed).grad.scale_(1 + 2**-20)


class UnnormalisedSequence(Fault):
    """Every rank takes the loss of the whole sequence, and their gradients are added up as if each had taken a part."""

    needs = SequenceParallel

    def inject(self) -> None:
        @self.once_begun(sequence_parallel_utils.GatherOp, "apply")
        def _(gather: Any, x: Any) -> Any:
            return sequence_parallel_utils.AllGatherOp.apply(x)


class ExpertsTooLarge(Fault):
    """Their gradients are averaged over their own copies, though they come from every rank's tokens."""

    needs = ExpertParallel

    def inject(self) -> None:
        @self.once_begun(self.program, "average_experts")
        def _(average: Any, network: Any, copies: Any, shards: int) -> None:
            average(network, copies, copies.nranks)


@dataclass
class WrongAuxiliaryLoss(Fault):
    """Its value is reported rightly. Its gradient is multiplied by the expert-parallel degree, or is lost."""

    detached: bool = False
    needs = ExpertParallel

    def admit(self, program: Program) -> None:
        super().admit(program)
        if not program.case.model.options.get("balance"):
            raise UnsupportedError("This fault needs tiny_moe's auxiliary loss.")

    def inject(self) -> None:
        factor = 0 if self.detached else self.reporter.case.mesh["ep"]

        @self.once_begun(self.program.workload.definition, "loss")
        def _(loss: Any, output: Any, label: Any) -> Any:
            logits, auxiliary = output
            auxiliary = auxiliary.detach() + factor * (auxiliary - auxiliary.detach())
            return loss((logits, auxiliary), label)
