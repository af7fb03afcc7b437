"""Reading the host's tensors where they lie, for a reader that is done with them before training goes on."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import numpy as np
import paddle
from paddle.base import core

from suite.trace import spill
from suite.trace.arrays import Array

_EAGER = {paddle.float32: "f4", paddle.float64: "f8"}
_STATIC = {core.VarDesc.VarType.FP32: "f4", core.VarDesc.VarType.FP64: "f8"}
_allowed = ContextVar("borrowing", default=False)
_singly = ContextVar("borrowing singly", default=False)


@contextlib.contextmanager
def allowed(whether: bool = True) -> Iterator[None]:
    """Arrays that are read in this block may change with their tensors afterwards."""
    before = _allowed.set(whether)
    try:
        yield
    finally:
        _allowed.reset(before)


@contextlib.contextmanager
def singly() -> Iterator[None]:
    """For a reader that is done with each array before it reads the next, so that none need wait in a file."""
    before = _singly.set(True)
    try:
        with allowed():
            yield
    finally:
        _singly.reset(before)


def held(copy: Array) -> Array:
    """What was read from a tensor that could not be borrowed."""
    return copy if _singly.get() else spill.kept(copy)


def of_eager(tensor: paddle.Tensor) -> Array | None:
    """None if it must be copied."""
    if not (_allowed.get() and tensor.is_dense() and tensor._is_initialized() and tensor.place.is_cpu_place()):
        return None
    dtype = _EAGER.get(tensor.dtype)
    return _lent(tensor, tensor.data_ptr(), tensor.shape, dtype) if dtype and tensor.is_contiguous() else None


def of_static(tensor: Any) -> Array | None:
    if not (_allowed.get() and tensor._is_initialized() and tensor._place().is_cpu_place()):
        return None
    dtype = _STATIC.get(tensor._dtype())
    return _lent(tensor, tensor._ptr(), tensor.shape(), dtype) if dtype else None


def _lent(owner: object, address: int, shape: list[int], dtype: str) -> Array | None:
    return np.asarray(spill.Lent(owner, address, tuple(shape), dtype)) if all(shape) else None
