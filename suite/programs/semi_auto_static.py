"""Semi-automatic parallelism through `dist.to_static`, which compiles the whole step into one program on the PIR."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
import paddle.distributed as dist

from suite.capture import groups, layers
from suite.capture.compiled import UPDATES, Compiled
from suite.capture.reporter import Reporter, StepResult
from suite.errors import UnsupportedError
from suite.problems import precision
from suite.problems.optimizer import advance, learning_rate
from suite.problems.problem import fed
from suite.programs.program import scored
from suite.programs.semi_auto import SemiAuto
from suite.record import Arithmetic, Setup
from suite.trace.kinds import LEARNING_RATE


@dataclass
class SemiAutoStatic(SemiAuto):
    reshards: ClassVar[bool] = False

    def setup(self) -> Setup:
        setup, case, problem = super().setup(), self.case, self.workload_problem()
        batch, optimizer = problem.batch([0]), case.optimizer
        lacking = {
            "accumulate": case.accumulate > 1,
            "recompute": case.recompute,
            "verify.resume": case.verify.resume,
            "strategy.stage": self.stage > 0,
            "mixed precision": case.precision in precision.MIXED,
            f"the optimizer {optimizer.name}": f"pd_op.{optimizer.name.lower()}_" not in UPDATES,
            "weight decay, except under AdamW": optimizer.weight_decay and optimizer.name != "AdamW",
            "batches of varying shapes": not problem.fixed_shapes,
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
        workload, (first,) = self.workload_problem().workload, self.problem.shard(0, None)
        specs = [[self._spec(first.inputs, "input0")], [self._spec(first.labels, "label0")]]
        model = dist.to_static(network, None, lambda *pair: workload.loss(*pair) * factor, optimizer, input_spec=specs)
        model.train()

        compiled, position = Compiled(model, named), groups.position()
        reporter.follow(position, compiled.held)
        if reporter.verifying:
            compiled.fetch_gradients(clipped=self.case.optimizer.clip is not None)
        for step in reporter.steps:
            (batch,), own = self.problem.shard(step, None), self.problem.shard(step, position.shard)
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
