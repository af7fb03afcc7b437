"""The number formats that a case trains in."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import paddle

from suite.schema.case import Case
from suite.trace.formats import HALF

INITIAL_LOSS_SCALE, GOOD_STEPS = 2.0**15, 2000
"""The scale halves at each overflow, and doubles after that many steps without one."""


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
    if case.precision in HALF:
        return paddle.amp.auto_cast(level=case.amp_level, dtype=HALF[case.precision])
    return contextlib.nullcontext()


def decorate(case: Case, network: paddle.nn.Layer, optimizer: Any) -> None:
    """Under O2, cast the weights to half precision in place, and have the optimizer keep master weights."""
    if case.master_weights:
        paddle.amp.decorate(network, optimizer, level="O2", dtype=HALF[case.precision])


def scaler(case: Case) -> Any:
    """Only float16 needs its loss scaled. Switched off, a scaler passes every call through."""
    return paddle.amp.GradScaler(
        case.precision == "fp16", INITIAL_LOSS_SCALE, incr_every_n_steps=GOOD_STEPS, decr_every_n_nan_or_inf=1
    )
