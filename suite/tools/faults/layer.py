"""A fault in one sublayer or operator, by which the self-test scores the search for the first that differs."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import paddle
from paddle import nn
from paddle.distributed.fleet.layers.mpu import mp_ops

from suite.errors import UsageError, suggestion
from suite.patches import Patches
from suite.programs.program import Program
from suite.programs.strategies.eager import Eager
from suite.tools.faults.base import INJECTED, Fault, after, put
from suite.trace import nests

KINDS = (
    *("epsilon", "momentum", "output", "not_a_number", "softmax", "gelu", "unreduced_output"),
    *("input_gradient", "weight_gradient", "detached", "unreduced_gradient"),
)


@dataclass
class InLayer(Fault):
    layer: str = ""
    kind: str = "output"
    size: float = 0.01
    everywhere: bool = True
    """Or only on `rank`."""
    needs = Eager

    def admit(self, program: Program) -> None:
        super().admit(program)
        assert isinstance(program, Eager)
        if self.kind not in KINDS:
            raise UsageError(f"fault.kind must be one of {', '.join(KINDS)}.")
        if self.layer not in (names := dict(program.workload.build()[0].named_sublayers())):
            raise UsageError(f"fault.layer names {self.layer}, which is no sublayer.{suggestion(self.layer, names)}")

    def inject(self) -> None:
        @after(self.reporter, "begin")
        def plant() -> None:
            if self.reporter.step == self.step and (self.everywhere or self.here):
                network = self.program.watch.inventory.named_networks()[0][1]
                self._plant(dict(network.named_sublayers())[self.layer])

    def _plant(self, layer: nn.Layer) -> None:
        if self.kind == "epsilon":
            layer._epsilon *= 1 + self.size
        elif self.kind == "momentum":
            layer._momentum *= 1 - self.size
        elif self.kind == "weight_gradient":
            layer.weight.register_hook(self._scaled)
        else:
            put(layer, "forward", functools.partial(self._forward, layer.forward))

    def _forward(self, forward: Any, x: paddle.Tensor) -> paddle.Tensor:
        if self.kind == "input_gradient":
            x = x.clone()
            x.register_hook(self._scaled)
        with Patches(INJECTED) as patches:
            if self.kind in ("softmax", "gelu"):  # the layer's own code, between its sublayers
                patches.around(nn.functional, self.kind)(lambda function, given: self._bent(function(given)))
            elif self.kind in ("unreduced_output", "unreduced_gradient"):
                collective = "_mp_allreduce" if self.kind == "unreduced_output" else "_c_identity"
                patches.set(mp_ops, collective, lambda given, *arguments, **options: given)
            y = forward(x)
        if self.kind == "detached":
            return y.detach() + 0 * y
        return self._bent(y) if self.kind == "output" else y * float("nan") if self.kind == "not_a_number" else y

    def _scaled(self, gradient: paddle.Tensor) -> paddle.Tensor:
        return gradient * (1 + self.size)

    def _bent(self, y: paddle.Tensor) -> paddle.Tensor:
        """Not a plain factor, which a norm after the layer would undo."""
        return y + self.size * y * y


@dataclass
class InOperator(Fault):
    """As a new build's kernel would be: wrong wherever it is called."""

    operator: str = ""
    """Paddle's name for it."""
    function: str = ""
    """What reaches it from Python, under `paddle`, if that is not its name in `_C_ops`."""
    backward: bool = False
    size: float = 0.01
    needs = Eager

    def inject(self) -> None:
        owner, name = (self.function or f"_C_ops.{self.operator}").split(".")
        scale = paddle._C_ops.scale

        def bent(x: paddle.Tensor) -> paddle.Tensor:
            if not x.is_floating_point():
                return x
            return paddle.multiply(x, scale(x.abs() / x.abs().max().detach(), self.size, 1.0, True))

        def ahead_of_backward(x: Any) -> Any:
            if isinstance(x, paddle.Tensor) and not x.stop_gradient:
                (x := x.clone()).register_hook(lambda gradient: scale(gradient, 1 + self.size, 0.0, True))
            return x

        @self.once_begun(getattr(paddle, owner), name)
        def _(original: Any, /, *given: Any, **options: Any) -> Any:
            if self.backward:
                return original(*nests.mapped(ahead_of_backward, given), **options)
            output = original(*given, **options)
            return (bent(output[0]), *output[1:]) if isinstance(output, tuple) else bent(output)
