"""Semi-automatic parallelism: weights and batches are distributed tensors, and Paddle works out the collectives.

It runs eagerly, or through `dist.to_static`, which compiles the whole step into one program on the PIR.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import nn

from suite.capture import groups, layers
from suite.capture.compiled import UPDATES, Compiled
from suite.capture.reporter import Reporter, StepResult
from suite.devices import kinds
from suite.errors import UnsupportedError
from suite.programs.program import scored
from suite.programs.strategies import splitting
from suite.programs.strategies.eager import ONE_RANK, Eager
from suite.schema.record import Arithmetic, Method, Setup
from suite.trace import nests
from suite.trace.formats import HALF
from suite.trace.kinds import LEARNING_RATE
from suite.workloads import precision
from suite.workloads.base import Batch, fed
from suite.workloads.optimizer import advance, learning_rate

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
            raise UnsupportedError(ONE_RANK)
        if case.batch_size % (case.mesh["dp"] * case.passes):
            raise UnsupportedError("Paddle cannot cut a batch unevenly: batch_size must divide by dp and accumulate.")
        if self.stage and (case.mesh["dp"] == 1 or case.optimizer.name not in SHARDABLE):
            raise UnsupportedError(f"Stage {self.stage} needs strategy.dp of at least 2, and AdamW or SGD.")
        if self.stage > 1 and case.device == "cpu":
            raise UnsupportedError(f"Stage {self.stage} needs a reduce-scatter kernel, which the CPU lacks.")
        if case.mesh["mp"] > 1:
            splitting.chosen(self.model_workload().network(), case)
        shims = (*super().setup().shims, "gloo_groups", *(["reshard_partial"] if self.stage else []))
        # Every rank computes the loss of the global batch. Dropout's masks on distributed tensors cannot be read.
        return Setup(Method("global_batch", dropout=False), Arithmetic(same=False), shims=shims)

    def train(self) -> None:
        dist.init_parallel_env()
        model, _, optimizer = self.parallelized()
        scaler = self.scaler()
        scaler = dist.shard_scaler(scaler) if scaler.is_enable() else scaler
        self.fit(layers.parameters(model), model, optimizer, scaler)

    def accumulate(self, model: nn.Layer, optimizer: Any, scaler: Any, batches: list[Batch]) -> None:
        """Every rank is given the global batch, and Paddle cuts it."""
        super().accumulate(model, optimizer, scaler, self.workload.shard(self.watch.reporter.step, None))

    def parallelized(self) -> tuple[nn.Layer, Any, Any]:
        """The model, its optimizer, and that optimizer as it is to be called."""
        ranks = np.arange(self.case.world_size).reshape(self.case.mesh["dp"], self.case.mesh["mp"])
        self.mesh = dist.ProcessMesh(ranks, dim_names=["dp", "mp"])
        network = self.build()[0]
        config = {"mp_config": {"parallelize_plan": self._plan(network)}}
        model, _ = dist.parallelize(network, mesh=self.mesh, config=config)
        for name, own in model.named_parameters(include_sublayers=False):  # parallelize reaches only sublayers
            setattr(model, name, dist.shard_tensor(own, self.mesh, [dist.Replicate(), dist.Replicate()]))
        inner = self.workload.optimizer_for(model)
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
        tensors = self.model_workload().tensors(nest)
        return nests.mapped(lambda tensor: dist.shard_tensor(tensor, self.mesh, placements), tensors)

    def forward(self, model: nn.Layer, optimizer: Any, batch: Batch) -> paddle.Tensor:
        with precision.autocast(self.case):
            output = nests.call(model, self.distributed(batch.inputs))
            return self.model_workload().definition.loss(output, self.distributed(batch.labels))


class SemiAutoStatic(SemiAuto):
    reshards: ClassVar[bool] = False

    def setup(self) -> Setup:
        setup, case, workload = super().setup(), self.case, self.model_workload()
        batch, optimizer = workload.batch([0]), case.optimizer
        lacking = {
            "accumulate": case.accumulate > 1,
            "recompute": case.recompute,
            "verify.resume": case.verify.resume,
            "strategy.stage": self.stage > 0,
            "mixed precision": case.precision in HALF,
            f"the optimizer {optimizer.name}": f"pd_op.{optimizer.name.lower()}_" not in UPDATES,
            "weight decay, except under AdamW": optimizer.weight_decay and optimizer.name != "AdamW",
            "batches of varying shapes": not workload.fixed_shapes,
            "nested inputs or labels": not all(isinstance(each, np.ndarray) for each in (batch.inputs, batch.labels)),
            "both dp and mp on CPU": case.device == "cpu" and min(case.mesh["dp"], case.mesh["mp"]) > 1,
            "a model with experts": case.plan.experts,
        }
        for what in filter(lacking.get, lacking):
            raise UnsupportedError(f"strategy.to_static=true does not take {what}.")
        arithmetic = Arithmetic(same=False, float32_scalars=True)
        return replace(setup, arithmetic=arithmetic, shims=("engine_gloo", "engine_barrier"))

    def run(self, reporter: Reporter) -> None:
        network, inner, optimizer = self.parallelized()
        named, factor = layers.parameters(network), self.case.loss_factor
        definition, (first,) = self.model_workload().definition, self.workload.shard(0, None)
        specs = [[self._spec(first.inputs, "input0")], [self._spec(first.labels, "label0")]]
        model = dist.to_static(
            network, None, lambda *pair: definition.loss(*pair) * factor, optimizer, input_spec=specs
        )
        model.train()

        compiled, position = Compiled(model, named), groups.position()
        reporter.follow(position, compiled.held)
        if reporter.verifying:
            compiled.fetch_gradients(clipped=self.case.optimizer.clip is not None)
        for step in reporter.steps:
            (batch,), own = self.workload.shard(step, None), self.workload.shard(step, position.shard)
            inputs, labels = self.distributed((batch.inputs, batch.labels))
            reporter.begin(step)
            loss = model(inputs, labels)
            result = StepResult(tensors=compiled.gradients())
            result.tensors.add(LEARNING_RATE, np.array(learning_rate(inner)))
            advance(inner)
            reporter.end(scored(result, own, [loss.item() / factor], fed(own) if reporter.verifying else ""))

    def _spec(self, array: Any, name: str) -> Any:
        from paddle.distributed.auto_parallel.static import dist_input_spec  # not in Paddle 2

        return dist_input_spec.DistributedInputSpec.from_dtensor(self.distributed(array), name)
