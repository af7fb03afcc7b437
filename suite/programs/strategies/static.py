"""What the strategies that build static programs share."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle
from paddle import nn

from suite import shims
from suite.capture import borrowing, layers, scopes
from suite.capture.reporter import Reporter, StepResult
from suite.devices import kinds, local
from suite.errors import UnsupportedError
from suite.programs.program import Strategy, scored
from suite.schema.record import Arithmetic, Method, Setup, Traits
from suite.trace import nests
from suite.trace.arrays import Named, keyed
from suite.trace.formats import HALF
from suite.trace.kinds import LEARNING_RATE, Kind
from suite.trace.mesh import Position
from suite.trace.steps import Local
from suite.workloads import optimizer
from suite.workloads.base import Batch, fed, mean_loss
from suite.workloads.network import EagerWorkload

STATIC = Setup(Method(dropout=False), Arithmetic(float32_scalars=True), Traits(evaluates=True))


@dataclass
class Static(Strategy):
    workload: EagerWorkload

    def __post_init__(self) -> None:
        super().__post_init__()
        self.named: layers.Parameters = {}
        self.inner: Any = None
        self.main: Any = None
        self.device = local.place(self.case)

    def examine(self) -> tuple[str, ...]:
        """Refuse a model that only runs eagerly, and return the shims that building it needs."""
        if kinds.is_custom(self.case.device):
            raise UnsupportedError("Paddle cannot join a static program's ranks on a custom device. Use device=cpu.")
        if self.case.precision in HALF:
            raise UnsupportedError("A static program's mixed precision is its own, and the reference cannot repeat it.")
        workload = self.model_workload()
        if not workload.fixed_shapes:
            raise UnsupportedError("A static program needs batches of one shape: have `collate` pad to a fixed length.")
        workload.loss(*workload.seeded(), workload.batch([0]))  # an error here is the model's own
        shims.apply(shims.in_use(self.case, ["old_ir_operators"]))
        paddle.enable_static()
        try:
            with paddle.static.program_guard(paddle.static.Program(), paddle.static.Program()):
                inputs, labels = placeholders(workload.batch([0]))
                network = workload.network()
                output = nests.call(network, inputs)
                workload.optimizer_for(network).minimize(workload.definition.loss(output, labels))
        except Exception as error:
            version, cause = paddle.__version__, str(error).strip().partition("\n")[0][:200]
            raise UnsupportedError(f"Paddle {version} cannot build this model in its old IR: {cause}") from None
        if not isinstance(output, paddle.static.Variable):
            raise UnsupportedError("The network must give one tensor, to be compared as its prediction.")
        return ("old_ir_operators",) if shims.old_ir.used else ()

    def static_network(self) -> tuple[nn.Layer, Named]:
        """Switch to static mode. Return the network, and the initial values that it has when built eagerly."""
        eager = layers.parameters(self.workload.seeded()[0])
        with borrowing.allowed():  # nothing ever changes them
            initial = {key.name: array for key, array in layers.values(eager).items()}
        paddle.enable_static()
        network = self.model_workload().network()
        self.named = layers.parameters(network)
        for name, parameter in self.named.items():
            # Eagerly, setting either of these sets the other.
            parameter.stop_gradient, parameter.trainable = eager[name].stop_gradient, not eager[name].stop_gradient
        self.inner = self.workload.optimizer_for(network)
        return network, initial

    def attach(self, reporter: Reporter, position: Position) -> None:
        """Once the program is built: let the reporter read its scope, and resume if that is the task."""
        reporter.follow(position, lambda: Local(scopes.values(self.named, self.inner)))
        if reporter.task.checkpoint is not None:
            scopes.restore(reporter.task.checkpoint, self.main, optimizer.schedule(self.inner), self.device)

    def begin(self, reporter: Reporter, step: int) -> None:
        reporter.offer_checkpoint(step, lambda: scopes.checkpoint(self.main, optimizer.schedule(self.inner)))
        reporter.begin(step)


def take_step(
    reporter: Reporter, inner: Any, batches: list[Batch], run: Callable[[Batch], Named], gradients: Callable[[], Named]
) -> None:
    """`run` gives a micro-batch's loss and metrics. Under gradient merge, the program counts the runs itself."""
    result = StepResult()
    result.tensors.add(LEARNING_RATE, np.array(optimizer.learning_rate(inner)))
    runs = list(map(run, batches))
    optimizer.advance(inner)
    with reporter.clock.paused(), borrowing.allowed():
        values = {name: [each[name].item() for each in runs] for name in runs[0]}
        scored(result, batches, values.pop("loss"), fed(batches) if reporter.verifying else "")
        result.metrics = {name: mean_loss(each, batches) for name, each in values.items()}
        result.tensors |= Local(keyed(Kind.GRADIENT, gradients()))
    reporter.end(result)


def feed(batch: Batch) -> Named:
    """Its arrays by the names of their variables: `input0`, `input1` and so on, then `label0`."""
    sides = {"input": batch.inputs, "label": batch.labels}
    return {f"{side}{n}": array for side, nest in sides.items() for n, array in enumerate(nests.leaves(nest))}


def placeholders(batch: Batch) -> tuple[Any, Any]:
    """Variables for inputs and labels like these, in batches of any size."""
    variables = [paddle.static.data(name, [None, *a.shape[1:]], a.dtype.name) for name, a in feed(batch).items()]
    return nests.refilled((batch.inputs, batch.labels), variables)
