"""Semi-automatic parallelism: weights and batches are distributed tensors, and Paddle works out the collectives."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import nn

from suite.capture import layers
from suite.devices import kinds
from suite.errors import UnsupportedError
from suite.problems import precision
from suite.problems.optimizer import advance
from suite.problems.problem import Batch
from suite.programs import splitting
from suite.programs.eager import Eager
from suite.record import Arithmetic, Method, Setup
from suite.trace import nests

SHARDABLE = "AdamW", "SGD"
"""The optimizers that `shard_optimizer` takes. Any other updates distributed tensors as it is."""


@dataclass
class SemiAuto(Eager):
    stage: int = 0
    to_static: bool = False
    """The YAML file chooses the class by it."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.stage not in range(4):
            raise ValueError("stage must be from 0 to 3")

    def setup(self) -> Setup:
        case = self.case
        if not hasattr(dist, "parallelize"):
            raise UnsupportedError(f"Paddle {paddle.__version__} has no dist.parallelize.")
        if kinds.is_custom(case.device):
            raise UnsupportedError("Paddle cannot reshard a distributed tensor on a custom device. Use device=cpu.")
        if case.world_size == 1:
            raise UnsupportedError("There is nothing to split over one rank. strategy=single runs the model whole.")
        if case.batch_size % (case.mesh["dp"] * case.passes):
            raise UnsupportedError("Paddle cannot cut a batch unevenly: batch_size must divide by dp and accumulate.")
        if self.stage and (case.mesh["dp"] == 1 or case.optimizer.name not in SHARDABLE):
            raise UnsupportedError(f"Stage {self.stage} needs strategy.dp of at least 2, and AdamW or SGD.")
        if self.stage > 1 and case.device == "cpu":
            raise UnsupportedError(f"Stage {self.stage} needs a reduce-scatter kernel, which the CPU lacks.")
        if case.mesh["mp"] > 1:
            splitting.chosen(self.workload_problem().network(), case)
        shims = (*super().setup().shims, "gloo_groups", *(["reshard_partial"] if self.stage else []))
        # Every rank computes the loss of the global batch. Dropout's masks on distributed tensors cannot be read.
        return Setup(Method("global_batch", dropout=False), Arithmetic(same=False), shims=shims)

    def train(self) -> None:
        dist.init_parallel_env()
        model, inner, optimizer = self.parallelized()
        scaler = self.scaler()
        scaler = dist.shard_scaler(scaler) if scaler.is_enable() else scaler

        for _ in self.loader(layers.parameters(model), model, optimizer, scaler):
            for batch in self.problem.shard(self.watch.reporter.step, None):
                scaler.scale(self.loss(model, optimizer, batch)).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.clear_grad()
            advance(inner)

    def parallelized(self) -> tuple[nn.Layer, Any, Any]:
        """The model, its optimizer, and that optimizer as it is to be called."""
        ranks = np.arange(self.case.world_size).reshape(self.case.mesh["dp"], self.case.mesh["mp"])
        self.mesh = dist.ProcessMesh(ranks, dim_names=["dp", "mp"])
        network = self.build()[0]
        config = {"mp_config": {"parallelize_plan": self._plan(network)}}
        model, _ = dist.parallelize(network, mesh=self.mesh, config=config)
        for name, own in model.named_parameters(include_sublayers=False):  # parallelize reaches only sublayers
            setattr(model, name, dist.shard_tensor(own, self.mesh, [dist.Replicate(), dist.Replicate()]))
        inner = self.problem.optimizer_for(model)
        if self.case.optimizer.name not in SHARDABLE:
            return model, inner, inner
        stage = getattr(dist, f"ShardingStage{self.stage}")("dp", self.mesh) if self.stage else None
        return model, inner, dist.shard_optimizer(inner, stage)

    def _plan(self, network: nn.Layer) -> dict[str, Any]:
        chosen = splitting.chosen(network, self.case) if self.case.mesh["mp"] > 1 else {}
        column = dist.ColWiseParallel(gather_output=not self.case.plan.row)
        return {
            re.escape(name): column if kind == "column" else dist.RowWiseParallel()
            for name, (kind, _) in chosen.items()
        }

    def distributed(self, nest: Any) -> Any:
        """Each data-parallel rank keeps its own samples of these arrays."""
        placements = [dist.Shard(0) if self.case.mesh["dp"] > 1 else dist.Replicate(), dist.Replicate()]
        tensors = self.workload_problem().tensors(nest)
        return nests.mapped(lambda tensor: dist.shard_tensor(tensor, self.mesh, placements), tensors)

    def forward(self, model: nn.Layer, optimizer: Any, batch: Batch) -> paddle.Tensor:
        with precision.autocast(self.case):
            output = nests.call(model, self.distributed(batch.inputs))
            return self.workload_problem().workload.loss(output, self.distributed(batch.labels))
