"""A program of the old IR: operators with roles, which read and overwrite named variables."""

from __future__ import annotations

import math
import re
from typing import Any

import paddle

from suite.capture import scopes
from suite.capture.static.graph import UPDATED, Graph, Port, Update, survivors

core = paddle.base.core
KINDS, ROLES = core.VarDesc.VarType, core.op_proto_and_checker_maker.OpRole
SEEDS_BACKWARD = int(ROLES.Backward) | int(ROLES.Loss)
WITHIN_OPTIMIZER = re.compile(r"/(gradient_clip|regularization)")
READER = "the program takes its batches from a reader inside it. Feed it, from a loader with iterable=True"


def _attribute(op: Any, name: str) -> Any:
    return op.attr(name) if op.has_attr(name) else None


def _inputs(op: Any, slot: str) -> list[str]:
    return [name for each in op.input_names if each.lower() == slot for name in op.input(each)]


class OldGraph(Graph):
    def __init__(self, program: Any) -> None:
        super().__init__()
        self._block = block = program.global_block()
        everything = scopes.operators(program)
        seeds = [op for op in block.ops if _attribute(op, "op_role") == SEEDS_BACKWARD and op.type == "fill_constant"]
        for number, op in enumerate(seeds):
            if block.has_var(loss := op.output_arg_names[0].partition("@GRAD")[0]):
                self.losses[f"loss {number}"] = Port(op, block.var(loss))
        self.backward = bool(seeds)
        for op in everything:
            for weight, gradient in zip(_inputs(op, "param"), _inputs(op, "grad"), strict=False):
                self._read_update(op, block.var(weight), gradient)
        if not self.updates:
            return
        forward = [op for op in everything if not (_attribute(op, "op_role") or 0) & ~int(ROLES.Loss)]
        later = block.ops[block.ops.index(seeds[-1]) :] if seeds else []
        self._read_forward([op for op in forward if op not in later])
        self.wire = "fp16" if any(_attribute(op, "out_dtype") == int(KINDS.FP16) for op in later) else None

    def _read_update(self, update: Any, weight: Any, gradient: str) -> None:
        block, first = update.block, update
        for op in reversed(block.ops[: block.ops.index(update)]):
            if WITHIN_OPTIMIZER.search(_attribute(op, "op_namescope") or ""):
                gradient = _inputs(op, "x")[0] if gradient in op.output_arg_names else gradient
                first = op if gradient in op.input_arg_names else first
        value = block._var_recursive(gradient)
        operands = [name for name in update.input_arg_names if block._var_recursive(name).persistable]
        found = Update(Port(first, value), operands)
        self.add_update(weight.name, found, weight.is_parameter, value.type == KINDS.SELECTED_ROWS)
        self.conditional |= block.idx > 0

    def _read_forward(self, forward: list[Any]) -> None:
        read = {name for op in forward for name in op.input_arg_names}
        for name, variable in self._block.vars.items():
            if variable.persistable and variable.type == scopes.DENSE:
                if name.startswith("learning_rate"):
                    self.rates.append(name)
                elif variable.is_parameter or (name in read and math.prod(variable.shape) > 1):
                    self.tensors += [name] * (name in read or name in self.updates)
        for op in forward:
            if op.type == "feed":
                self.fed[op.output("Out")[0]] = tuple(self._block.var(op.output("Out")[0]).shape)
            elif op.type == "read":
                self.obstacle = READER
            elif op.type == "cast" and op.attr("out_dtype") in (int(KINDS.FP16), int(KINDS.BF16)):
                self.forward.append("half")
            elif op.type == "dropout" and op.block is self._block:
                if not op.attr("is_test"):
                    self.masks[f"mask {len(self.masks)}"] = Port(op, self._block.var(op.output("Mask")[0]))
            else:
                self.forward.append(op.type)
        self.unused = self.fed.keys() - read

    def _variable(self, name: str, shape: Any, dtype: Any, block: Any, written: bool) -> Any:
        """The operator that runs an inner block lists what that block reads and writes."""
        self.added[name] = paddle.base.data_feeder.convert_dtype(dtype)
        for op in self._block.ops if block.idx else ():
            if op.type == "conditional_block" and op._block_attr_id("sub_block") == block.idx:
                op.desc.set_input("Input", [*op.input("Input"), name])
                op.desc.set_output("Out", [*op.output("Out"), *[name] * written])
        return self._block.create_var(name=name, shape=shape, dtype=dtype, persistable=True)

    def _insert(self, beside: Any, after: bool, *operators: tuple[str, Any, Any, dict[str, Any]]) -> None:
        block, role = beside.block, beside.attr("op_role") & ~int(ROLES.Loss)
        for index, (kind, inputs, output, attributes) in enumerate(operators, block.ops.index(beside) + after):
            made = {"inputs": inputs, "outputs": {"Out": output}, "attrs": attributes | {"op_role": role}}
            block._insert_op_without_sync(index, type=kind, **made)

    def _mark(self, port: Port) -> None:
        flag = self._variable(UPDATED, [1], KINDS.FP32, port.operator.block, written=True)
        self._insert(
            port.operator, False, ("fill_constant", {}, flag, {"shape": [1], "dtype": KINDS.FP32, "value": 1.0})
        )

    def _keep(self, port: Port, name: str, after: bool = False, instead: str | None = None) -> None:
        value, like = port.value, (port.value.shape, port.value.dtype, port.operator.block)
        self._insert(port.operator, after, ("assign", {"X": value}, self._variable(name, *like, written=True), {}))
        if instead:
            self._insert(port.operator, after, ("assign", {"X": self._variable(instead, *like, False)}, value, {}))

    def _mask(self, port: Port, name: str) -> None:
        op, mask = port.operator, port.value
        x, out = self._block.var(op.input("X")[0]), self._block.var(op.output("Out")[0])
        wide = self._block.create_var(name=f"{name}.wide", shape=x.shape, dtype=x.dtype)
        factor = survivors(op.attr("dropout_prob"), op.attr("dropout_implementation"))
        self._insert(
            op,
            True,
            ("assign", {"X": self._variable(name, x.shape, mask.dtype, self._block, written=False)}, mask, {}),
            ("cast", {"X": mask}, wide, {"in_dtype": mask.dtype, "out_dtype": x.dtype}),
            ("elementwise_mul", {"X": x, "Y": wide}, out, {"axis": -1}),
            ("scale", {"X": out}, out, {"scale": factor}),
        )
        port.value = x  # a mask need not declare its shape
