"""The number formats that a case trains in."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import paddle

from suite.case import Case

MIXED = {"fp16": "float16", "bf16": "bfloat16"}


def dtype(case: Case) -> str:
    """Of weights and inputs."""
    return "float64" if case.precision == "fp64" else "float32"


@contextlib.contextmanager
def default_dtype(name: str) -> Iterator[None]:
    before = paddle.get_default_dtype()
    paddle.set_default_dtype(name)
    try:
        yield
    finally:
        paddle.set_default_dtype(before)


def autocast(case: Case) -> contextlib.AbstractContextManager[Any]:
    if case.precision in MIXED:
        return paddle.amp.auto_cast(dtype=MIXED[case.precision])
    return contextlib.nullcontext()
