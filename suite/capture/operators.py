"""A tap on every eager operator, for the one step in which a red case's first layer that differs is looked into."""

from __future__ import annotations

import itertools
import re
import sys
import types
from collections.abc import Callable
from typing import Any

import numpy as np
import paddle

from suite import callers
from suite.capture import layers
from suite.capture.sublayers import StepRecorder, SublayerTap, own_view, tensors_in
from suite.patches import Function, Patches
from suite.trace import nests
from suite.trace.activations import Operator

NAMING = "FLAGS_enable_unique_name"
"""Has Paddle name each output after the operator that made it, as in `scale3_out_float32_2x4`."""
METHODS = re.compile(r"__r?(add|sub|mul|truediv|floordiv|pow|mod|matmul)__|__(gt|ge|lt|le)__|_[gs]etitem_dygraph|clone")
"""Those of a tensor that reach an operator from C++."""
KNOWN_AS = {"linear": "matmul", "_setitem_dygraph": "set_value"}
UNSET = "empty", "empty_like"
OperatorListener = Callable[[str, Function, tuple[Any, ...], dict[str, Any]], Any]


def intercept(patches: Patches, call: OperatorListener) -> None:
    """`call` is given each operator's path under `paddle`, its function and its arguments."""

    def wrap(owner: Any, name: str, path: str) -> None:
        patches.around(owner, name)(lambda original, /, *given, **options: call(path, original, given, options))

    for home, module in list(sys.modules.items()):
        for name, value in list(vars(module).items()) if home.startswith("paddle.") and "libpaddle" not in home else ():
            if home in ("paddle._C_ops", "paddle._legacy_C_ops"):
                if callable(value) and not name.startswith("_"):
                    wrap(module, name, f"{home.removeprefix('paddle.')}.{name}")
            elif isinstance(value, types.BuiltinFunctionType) and str(value.__module__).endswith(".ops"):
                wrap(module, name, f"_C_ops.{value.__name__}")  # it was imported by name
    for name in filter(METHODS.fullmatch, list(vars(paddle.Tensor))):
        wrap(paddle.Tensor, name, f"Tensor.{name}")


class OperatorTap:
    def __init__(self, sublayers: SublayerTap, notice: Callable[..., None] = lambda *call: None) -> None:
        """`notice` is told each operator's number, path, arguments and output."""
        self._sublayers, self._notice, self._numbers, self._busy = sublayers, notice, itertools.count(), False
        if NAMING in paddle.base.core.globals().keys():  # noqa: SIM118 - it is no dict
            intercept(Patches("watching operators"), self._call)

    def _call(self, path: str, function: Function, given: tuple[Any, ...], options: dict[str, Any]) -> Any:
        name, recorder = path.rpartition(".")[2], None if self._busy else self._sublayers.active()
        if recorder is None or name in UNSET or not recorder.has_room():
            return function(*given, **options)
        in_place = name == "_setitem_dygraph" or (name.endswith("_") and not name.endswith("__"))
        self._busy = True
        try:
            inputs, views = tensors_in([given, options]), dict[int, paddle.Tensor]()
            if not in_place and any(not each.stop_gradient for each in inputs):
                given, options = nests.mapped(lambda each: own_view(each, views, weights=True), (given, options))
            # The flag renames what it is given in place, and an optimizer goes by those names.
            naming = path.startswith("Tensor.") and not in_place
            paddle.set_flags({NAMING: naming})
            output = function(*given, **options)
            if outputs := _results(given[0] if output is None and given else output, inputs):
                made_by = re.match(r"([a-z_]+)\d+_out", outputs[0].name) if naming else None
                name, number = made_by[1] if made_by else KNOWN_AS.get(name, name), next(self._numbers)
                _record(recorder, name, number, inputs, outputs, list(views.values()))
                self._notice(number, path, given, options, output)
            return output
        finally:
            self._busy = False
            paddle.set_flags({NAMING: False})


def _results(output: Any, inputs: list[paddle.Tensor]) -> list[paddle.Tensor]:
    """A tuple also holds what the kernel keeps for its backward pass, which may be memory that it never wrote."""
    found = tensors_in(output)
    if not isinstance(output, tuple):
        return found
    return found[:1] + [each for each in found[1:] if any(map(each._is_shared_buffer_with, inputs))]


def _record(
    recorder: StepRecorder,
    name: str,
    number: int,
    inputs: list[paddle.Tensor],
    outputs: list[paddle.Tensor],
    views: list[paddle.Tensor],
) -> None:
    scope, shapes = list(recorder.scope), tuple(tuple(each.shape) for each in inputs)
    called = Operator(name, number, callers.line(), shapes, backward=recorder.in_backward)
    values = list(map(recorder.measure, outputs))
    spoils = any(each.non_finite for each in values) and _strangeness(outputs) > _strangeness(inputs)
    recorder.operators.append((scope, called._replace(values=values, spoils=spoils)))

    def follow(slot: int) -> Callable[[paddle.Tensor | None], None]:
        def arrived(gradient: paddle.Tensor | None) -> None:
            if values := list(map(recorder.measure, tensors_in(gradient))):
                passed = called._replace(backward=True, slot=slot, values=values, spoils=bool(values[0].non_finite))
                recorder.operators.append((scope, passed))

        return arrived

    for slot, view in enumerate(views):
        recorder.hooks.callback(view.register_hook(follow(slot)).remove)


def _strangeness(tensors: list[paddle.Tensor]) -> int:
    """2 with a NaN, 1 with an infinity, and otherwise 0."""
    arrays = list(map(layers.array, tensors))
    return max((2 if np.isnan(each).any() else int(np.isinf(each).any()) for each in arrays), default=0)
