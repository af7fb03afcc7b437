"""What the strategies that build static programs share."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import paddle
from paddle import nn

from suite import compat
from suite.devices import local
from suite.errors import UnsupportedError
from suite.training import layers, precision, programs
from suite.training.problem import Batch
from suite.training.strategy import Strategy
from suite.training.tensors import Named, Tensors


@dataclass
class Static(Strategy):
    def __post_init__(self) -> None:
        super().__post_init__()
        self.named: layers.Parameters = {}
        self.inner: Any = None
        self.main: Any = None
        self.device = local.place(self.case)

    def examine(self) -> tuple[str, ...]:
        """Refuse a model that only runs eagerly, and return the shims that building it needs."""
        if self.case.precision in precision.MIXED:
            raise UnsupportedError("A static program's mixed precision is its own, and the reference cannot repeat it.")
        problem = self.workload_problem()
        problem.loss(*problem.seeded(), problem.batch([0]))  # an error here is the model's own
        compat.apply(compat.in_use(self.case, ["old_ir_operators"]))
        paddle.enable_static()
        try:
            with paddle.static.program_guard(paddle.static.Program(), paddle.static.Program()):
                x, y = self.placeholders(problem.batch([0]), None)
                network = problem.network()
                output = network(x)
                problem.optimizer_for(network).minimize(problem.workload.loss(output, y))
        except Exception as error:
            version, cause = paddle.__version__, str(error).strip().partition("\n")[0][:200]
            raise UnsupportedError(f"Paddle {version} cannot build this model in its old IR: {cause}") from None
        if not isinstance(output, paddle.static.Variable):
            raise UnsupportedError("The network must give one tensor, to be compared as its prediction.")
        return ("old_ir_operators",) if compat.old_ir.used else ()

    @staticmethod
    def placeholders(batch: Batch, size: int | None) -> list[Any]:
        arrays = {"input": batch.inputs, "label": batch.labels}
        return [paddle.static.data(name, [size, *array.shape[1:]], array.dtype.name) for name, array in arrays.items()]

    def static_network(self) -> tuple[nn.Layer, Named]:
        """Switch to static mode. Return the network, and the initial values that it has when built eagerly."""
        eager = layers.parameters(self.problem.seeded()[0])
        initial = {key.name: array for key, array in layers.values(eager).items()}
        paddle.enable_static()
        network = self.workload_problem().network()
        self.named = layers.parameters(network)
        for name, parameter in self.named.items():
            # Eagerly, setting either of these sets the other.
            parameter.stop_gradient, parameter.trainable = eager[name].stop_gradient, not eager[name].stop_gradient
        self.inner = self.problem.optimizer_for(network)
        return network, initial

    def tensors(self) -> Tensors:
        return programs.values(self.named, self.inner)

    def checkpoint(self) -> bytes:
        return programs.checkpoint(self.main, self.inner)

    def restore(self, checkpoint: bytes) -> None:
        programs.restore(checkpoint, self.inner, self.device)
