"""A program of the PIR, in which each value is made once. Under gradient merge, the Engine cuts it into several."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import paddle

from suite.capture.static.graph import UPDATED, Graph, Port, Update, survivors

NEAR = 8
"""Operators: a clipping factor is this near to the root of its norm, and a decay to its weight."""


def kind(op: Any) -> str:
    return op.name().partition(".")[2]


def _operators(block: Any) -> Iterator[Any]:
    for op in block.ops:
        yield op
        for inner in op.blocks():
            yield from _operators(inner)


def _operands(op: Any) -> dict[str, Any]:
    names = op.get_input_names() if op.name().startswith("pd_op.") and not op.num_regions() else []
    return {name: value for name, value in zip(names, op.operands_source(), strict=False) if value.initialized()}


def variable(value: Any) -> str | None:
    """The variable of the scope that a value is."""
    op = value.get_defining_op()
    return value.name if op is None or kind(op) in ("parameter", "data") else None


def _comes_from(value: Any, wanted: Callable[[Any], bool], depth: int = NEAR) -> bool:
    if not (depth and value.initialized() and (op := value.get_defining_op())):
        return False
    return wanted(op) or any(_comes_from(each, wanted, depth - 1) for each in op.operands_source())


def received(update: Any) -> Port:
    """The gradient of an operator that updates, as it was before any decay was added to it, and before clipping."""
    weight, port = _operands(update)["param"], Port(update, _operands(update)["grad"])
    op = port.value.get_defining_op()
    if op and kind(op) == "add_n":
        terms = (op := op.operand_source(0).get_defining_op()).operands_source()
        decay = terms[-1].get_defining_op()
        if decay and kind(decay) == "scale" and _comes_from(terms[-1], lambda op: op == weight.get_defining_op(), 3):
            port = Port(op, terms[0])
    if (op := port.value.get_defining_op()) and kind(op) in ("clip", "clip_by_norm", "multiply"):
        factor = op.operand_source(1) if kind(op) == "multiply" else None
        if factor is None or (math.prod(factor.shape) == 1 and _comes_from(factor, lambda op: kind(op) == "sqrt")):
            port = Port(op, op.operand_source(0))
    return port


def updates(program: Any) -> Iterator[Any]:
    return (op for op in _operators(program.global_block()) if _operands(op).keys() >= {"param", "grad"})


class PirGraph(Graph):
    def __init__(self, plan: Any) -> None:
        super().__init__()
        programs = list(map(plan.ir_program, dict.fromkeys(job.type() for job in plan.job_list())))
        for op in (op for program in programs for op in updates(program)):
            operands, gradient = _operands(op), received(op)
            weight, held = variable(operands["param"]), list(filter(None, map(variable, operands.values())))
            sparse = gradient.value.is_selected_row_type()
            self.add_update(weight or "a tensor", Update(gradient, held), weight is not None, sparse)
            self.conditional |= op.get_parent_block().parent_op.name() != "builtin.module"
        for program in programs:
            self._read(program)

    def _read(self, program: Any) -> None:
        state = {name for update in self.updates.values() for name in update.operands} - self.updates.keys()
        ahead: list[Any] = []
        for op in program.global_block().ops:
            value = op.result(0) if op.num_results() else None
            if value is None:
                continue
            if kind(op) == "data" and not value.persistable:
                self.fed[value.name] = tuple(value.shape)
            elif kind(op) in ("parameter", "data"):
                if value.name.startswith("learning_rate"):
                    self.rates += [value.name] * (value.name not in self.rates)
                elif kind(op) == "parameter" and value.name not in {*state, *self.tensors}:
                    self.tensors.append(value.name)
            elif _seeds_backward(op):
                self.losses[f"loss {len(self.losses)}"] = Port(op, op.operand_source(0))
                self._read_forward(ahead)
                self.backward, ahead = True, []
            else:
                ahead.append(op)

    def _read_forward(self, forward: list[Any]) -> None:
        for op in forward:
            if kind(op) == "dropout":
                if not op.attrs()["is_test"]:
                    self.masks[f"mask {len(self.masks)}"] = Port(op, op.result(1))
            elif kind(op) == "cast" and op.result(0).dtype in (paddle.float16, paddle.bfloat16):
                self.forward.append("half")
            else:
                self.forward += [kind(op), *(kind(each) for inner in op.blocks() for each in _operators(inner))]

    @contextlib.contextmanager
    def _beside(self, op: Any, after: bool = False) -> Iterator[None]:
        with paddle.static.program_guard(op.get_parent_block().program):
            (paddle.pir.set_insertion_point_after if after else paddle.pir.set_insertion_point)(op)
            yield

    def _variable(self, name: str, shape: list[int], dtype: Any, op: Any) -> Any:
        self.added[name] = paddle.base.data_feeder.convert_dtype(dtype)
        with self._beside(op.get_parent_block().program.global_block().ops[0]):
            value = paddle._pir_ops.data(name, shape, dtype, paddle.base.core.Place())
        value.persistable = True
        return value

    def _mark(self, port: Port) -> None:
        flag = self._variable(UPDATED, [1], paddle.float32, port.operator)
        with self._beside(port.operator):
            paddle.assign(paddle.ones([1], "float32"), flag)

    def _keep(self, port: Port, name: str, after: bool = False, instead: str | None = None) -> None:
        value, like = port.value, (port.value.shape, port.value.dtype, port.operator)
        if instead:
            value.replace_all_uses_with(self._variable(instead, *like))
        target = self._variable(name, *like)
        value.stop_gradient = True  # one that an earlier job hands over has no such mark, and Paddle reads it
        with self._beside(port.operator, after):
            paddle.assign(value, target)

    def _mask(self, port: Port, name: str) -> None:
        op, x = port.operator, port.operator.operand_source(0)
        probability = op.attrs().get("p") or op.operands_source()[-1].get_defining_op().attrs()["value"]
        mask = self._variable(name, x.shape, port.value.dtype, op)
        port.value.replace_all_uses_with(mask)
        with self._beside(op):
            op.result(0).replace_all_uses_with(x * mask.astype(x.dtype) * survivors(probability, op.attrs()["mode"]))
        port.value = x


def _seeds_backward(op: Any) -> bool:
    """The backward pass begins with a one in the shape of the loss."""
    if kind(op) != "full_like" or math.prod(op.result(0).shape) != 1:
        return False
    return any("grad" in kind(each).split("_") or kind(each) == "scale" for each in op.result(0).all_used_ops())
