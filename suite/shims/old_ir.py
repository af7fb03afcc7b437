"""Functions that lost their branch for the old IR in Paddle 3. Fleet and the Engine still need that IR."""

from __future__ import annotations

import functools
import re
import sys
from collections.abc import Callable
from typing import Any

import paddle

from suite.patches import Patches

PUBLIC = re.compile(r"paddle(\.(nn|tensor|optimizer|distributed)\b.*)?")

used: set[str] = set()
"""The operators that have been supplied."""


def _operator(kind: str, inputs: dict[str, Any], **attributes: Any) -> Any:
    used.add(kind)
    helper = paddle.base.layer_helper.LayerHelper(kind)
    result = helper.create_variable_for_type_inference(inputs["X"].dtype)
    helper.append_op(type=kind, inputs=inputs, outputs={"Out": result}, attrs=attributes)
    return result


def _gelu(x: Any, approximate: bool = False, name: str | None = None) -> Any:
    return _operator("gelu", {"X": x}, approximate=approximate)


def _matmul(x: Any, y: Any, transpose_x: bool = False, transpose_y: bool = False, name: str | None = None) -> Any:
    return _operator("matmul_v2", {"X": x, "Y": y}, trans_x=transpose_x, trans_y=transpose_y)


def _sum(x: Any, axis: Any = None, dtype: Any = None, keepdim: bool = False, name: str | None = None) -> Any:
    axes, inputs = [axis] if isinstance(axis, int) else list(axis or []), {"X": x.astype(dtype) if dtype else x}
    return _operator("reduce_sum", inputs, dim=axes, keep_dim=keepdim, reduce_all=not axes)


def _softplus(x: Any, beta: float = 1, threshold: float = 20, name: str | None = None) -> Any:
    return _operator("softplus", {"X": x}, beta=float(beta), threshold=float(threshold))


def _unary(kind: str) -> Callable[..., Any]:
    return lambda x, name=None: _operator(kind, {"X": x})


def _binary(kind: str) -> Callable[..., Any]:
    return lambda x, y, name=None: _operator(kind, {"X": x, "Y": y})


STATIC: dict[str, Callable[..., Any]] = {
    **{name: _unary(name) for name in ("abs", "cos", "exp", "log", "log1p", "rsqrt", "sigmoid", "sin", "sqrt", "tanh")},
    "bmm": _binary("bmm"),
    "maximum": _binary("elementwise_max"),
    "minimum": _binary("elementwise_min"),
    "multiply": _binary("elementwise_mul"),
    "gelu": _gelu,
    "matmul": _matmul,
    "softplus": _softplus,
    "sum": _sum,
}


def _either(eager: Callable[..., Any], static: Callable[..., Any]) -> Callable[..., Any]:
    def call(*arguments: Any, **options: Any) -> Any:
        return (eager if paddle.base.framework.in_dynamic_or_pir_mode() else static)(*arguments, **options)

    return call


def operators(patches: Patches) -> None:
    if paddle.base.framework.use_pir_api():  # a script may yet leave it
        patches.after(paddle.pir_utils, "_switch_to_old_ir_")(functools.partial(_supply, patches))
    else:
        _supply(patches)


def _supply(patches: Patches) -> None:
    """Paddle's own layers reach these through many modules, so each module's name for one is replaced."""
    modules = [module for name, module in list(sys.modules.items()) if PUBLIC.fullmatch(name)]
    for name, static in STATIC.items():
        holders = [module for module in modules if _is_kernel(vars(module).get(name))]
        for module in holders:
            patches.set(module, name, _either(getattr(module, name), static))
        if holders and hasattr(paddle.static.Variable, name):
            patches.set(paddle.static.Variable, name, static)


def _is_kernel(function: object) -> bool:
    """One that still has its Python body keeps it."""
    return str(getattr(function, "__module__", "")).startswith("paddle.base.")
