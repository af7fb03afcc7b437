"""Functions that lost their branch for the old IR in Paddle 3. Fleet and the Engine still need that IR."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import paddle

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


def _sum(
    x: Any, axis: int | list[int] | None = None, dtype: Any = None, keepdim: bool = False, name: Any = None
) -> Any:
    axes = [axis] if isinstance(axis, int) else list(axis or [])
    return _operator(
        "reduce_sum", {"X": x.astype(dtype) if dtype else x}, dim=axes, keep_dim=keepdim, reduce_all=not axes
    )


def _elementwise(kind: str) -> Callable[..., Any]:
    return lambda x, y=None, name=None: _operator(kind, {"X": x} if y is None else {"X": x, "Y": y})


def _either(eager: Callable[..., Any], static: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(eager)
    def call(*arguments: Any, **options: Any) -> Any:
        return (eager if paddle.in_dynamic_mode() else static)(*arguments, **options)

    return call


def operators() -> None:
    functional = paddle.nn.functional
    lost: list[tuple[Any, str, Callable[..., Any]]] = [
        (functional, "gelu", _gelu),
        (functional, "tanh", _elementwise("tanh")),
        (paddle, "tanh", _elementwise("tanh")),
        (paddle, "sqrt", _elementwise("sqrt")),
        (paddle, "maximum", _elementwise("elementwise_max")),
        (paddle, "matmul", _matmul),
        (paddle, "sum", _sum),
    ]
    for owner, name, static in lost:
        setattr(owner, name, _either(getattr(owner, name), static))
