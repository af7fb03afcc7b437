"""One operator's call as a line of Python with its real inputs, for a script that shows a difference between builds."""

from __future__ import annotations

import io
import math
import types
from collections.abc import Callable
from typing import Any

import numpy as np
import paddle

from suite.capture import layers
from suite.capture.sublayers import tensors_in
from suite.patches import Function, Patches
from suite.trace.activations import Excerpt

PUBLIC = paddle, paddle.nn.functional, paddle.linalg
MOST_BYTES = 64 * 2**20


class Excerpter:
    """It takes the outermost public function round the operator, since that is what a bug report should name."""

    def __init__(self, wanted: int, backward: bool, send: Callable[[Excerpt], None]) -> None:
        self._wanted, self._backward, self._send = wanted, backward, send
        self._depth, self._within = 0, False
        patches = Patches("watching operators")
        for module in PUBLIC:
            for name in set(module.__all__):
                if isinstance(getattr(module, name, None), types.FunctionType):
                    self._wrap(patches, module, name)

    def _wrap(self, patches: Patches, module: Any, name: str) -> None:
        @patches.around(module, name)
        def _(original: Function, /, *given: Any, **options: Any) -> Any:
            self._depth += 1
            try:
                output = original(*given, **options)
            finally:
                self._depth -= 1
            if self._within and not self._depth:
                self._within = False
                self._take(f"{module.__name__}.{name}", given, options, output)
            return output

    def notice(self, number: int, path: str, given: tuple[Any, ...], options: dict[str, Any], output: Any) -> None:
        if number == self._wanted and self._depth:
            self._within = True
        elif number == self._wanted:
            self._take(f"paddle.{path}", given, options, output)

    def _take(self, function: str, given: tuple[Any, ...], options: dict[str, Any], output: Any) -> None:
        arrays: dict[str, Any] = {}
        inputs: dict[str, tuple[str, bool]] = {}

        def spelled(value: Any) -> str:
            if isinstance(value, paddle.Tensor):
                name = f"x{len(inputs)}"
                arrays[name] = np.array(layers.array(value))
                inputs[name] = str(value.dtype), self._backward and not value.stop_gradient
                return name
            if isinstance(value, list | tuple):
                inner = "".join(f"{spelled(each)}, " for each in value)
                return f"[{inner[:-2]}]" if isinstance(value, list) else f"({inner[:-1]})"
            if isinstance(value, float) and not math.isfinite(value):
                return f"float('{value}')"
            return "PLACE" if isinstance(value, paddle.base.core.Place) else repr(value)

        def finish(gradient: paddle.Tensor | None = None) -> None:
            upstream: dict[str, Any] = {} if gradient is None else {"upstream": layers.array(gradient)}
            if sum(each.nbytes for each in (arrays | upstream).values()) <= MOST_BYTES:
                np.savez_compressed(content := io.BytesIO(), **(arrays | upstream))
                self._send(Excerpt(f"{function}({', '.join(arguments)})", inputs, amp, content.getvalue()))

        arguments = [*map(spelled, given), *(f"{key}={spelled(value)}" for key, value in options.items())]
        tracer = paddle.base.framework._dygraph_tracer()
        level = tracer._amp_level.name
        amp = f"level={level!r}, dtype={tracer._amp_dtype!r}" if level in ("O1", "O2") else ""
        if self._backward:
            tensors_in(output)[0].register_hook(finish)
        else:
            finish()
