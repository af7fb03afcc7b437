"""A static program gives its trace by having its scope read."""

from __future__ import annotations

import contextlib
import pickle
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import paddle

from suite.capture import borrowing, layers
from suite.patches import Patches
from suite.trace.arrays import Array, Named, Tensors
from suite.trace.kinds import Key

DENSE = getattr(kinds := paddle.base.core.VarDesc.VarType, "DENSE_TENSOR", None) or kinds.LOD_TENSOR


def read(variable: str, scope: Any = None) -> Array:
    tensor = (scope or paddle.static.global_scope()).find_var(variable).get_tensor()
    return np.array(tensor) if (lent := borrowing.of_static(tensor)) is None else lent


def write(variable: str, array: Array, place: Any, scope: Any = None) -> None:
    (scope or paddle.static.global_scope()).var(variable).get_tensor().set(array, place)


def values(named: layers.Parameters, inner: Any) -> Tensors:
    """Weights, buffers and the optimizer's state."""
    variables = {Key(layers.kind(p), name): p for name, p in named.items()} | layers.accumulators(inner, named)
    return {key: read(variable.name) for key, variable in variables.items()}


def operators(program: Any) -> list[Any]:
    return [op for block in program.blocks for op in block.ops]


def preset(startup: Any, named: layers.Parameters, arrays: Named, place: Any) -> None:
    """Give parameters these values in place of their initialisers'. The start-up program still broadcasts them."""
    block, variables = startup.global_block(), {named[name].name for name in arrays}
    for index, op in reversed(list(enumerate(block.ops))):
        if not op.input_arg_names and variables.intersection(op.output_arg_names):
            block._remove_op(index, sync=False)  # each sync goes through the whole block
    for name, array in arrays.items():
        write(named[name].name, array, place)


@contextlib.contextmanager
def before_updates(look: Callable[[Any, list[tuple[Any, Any]]], None]) -> Iterator[None]:
    """While programs are built in here, show `look` each optimizer with the parameters and gradients it is given."""
    with Patches("capture") as patches:

        @patches.around(paddle.optimizer.Optimizer, "apply_gradients")
        def _(apply: Any, optimizer: Any, params_grads: list[tuple[Any, Any]]) -> Any:
            look(optimizer, params_grads)
            return apply(optimizer, params_grads)

        yield


@contextlib.contextmanager
def keeping_gradients() -> Iterator[dict[str, str]]:
    """While programs are built in here, each update first copies the gradients that it is given.

    By the end of a step, clipping has scaled them and gradient merge has zeroed them. Gives the copies' variable
    names, by their parameters'.
    """
    copies = {}

    def keep(inner: Any, pairs: list[tuple[Any, Any]]) -> None:
        for parameter, gradient in pairs:
            program, name = parameter.block.program, f"{parameter.name}.given"
            shape = {"shape": parameter.shape, "dtype": parameter.dtype}
            copy = program.global_block().create_var(name=name, persistable=True, **shape)
            with program._optimized_guard([parameter, gradient]):
                program.current_block().append_op(type="assign", inputs={"X": gradient}, outputs={"Out": copy})
            copies[parameter.name] = name

    with before_updates(keep):
        yield copies


def checkpoint(program: Any, scheduler: Any) -> bytes:
    """The files that `paddle.static.save` writes, and the schedule, which is no part of the program."""
    with tempfile.TemporaryDirectory() as folder:
        paddle.static.save(program, f"{folder}/saved")
        files = {path.name: path.read_bytes() for path in Path(folder).iterdir()}
    return pickle.dumps((files, scheduler and scheduler.state_dict()))


def restore(saved: bytes, program: Any, scheduler: Any, place: Any) -> None:
    files, schedule_state = pickle.loads(saved)
    with tempfile.TemporaryDirectory() as folder:
        for name, content in files.items():
            Path(folder, name).write_bytes(content)
        paddle.static.load(program, f"{folder}/saved", paddle.static.Executor(place))
    if scheduler:
        scheduler.set_state_dict(schedule_state)
