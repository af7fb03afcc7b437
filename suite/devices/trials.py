"""Paddle's collectives, tried against NumPy on any device and any number of ranks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist

DTYPES = "float32", "float64", "float16", "bfloat16", "int64"
Collective = Callable[[paddle.Tensor, Any, int], tuple[paddle.Tensor, Any]]
"""Given a rank's own row, every rank's row, and the rank: what came out, and what should have."""


def is_right(trial: Collective, dtype: str) -> bool:
    """The numbers are small and whole, so that every type holds them exactly."""
    rank, size = dist.get_rank(), dist.get_world_size()
    rows = (np.arange(2 * size * size).reshape(size, -1) % 7 + 1).astype("float32") * size
    result, expected = trial(paddle.to_tensor(rows[rank]).astype(dtype), rows, rank)
    return np.array_equal(result.astype("float32").numpy(), expected)


def all_reduce(own: paddle.Tensor, rows: Any, rank: int) -> tuple[paddle.Tensor, Any]:
    dist.all_reduce(own)
    return own, rows.sum(0)


def broadcast(own: paddle.Tensor, rows: Any, rank: int) -> tuple[paddle.Tensor, Any]:
    dist.broadcast(own, src=len(rows) - 1)
    return own, rows[-1]


def reduce(own: paddle.Tensor, rows: Any, rank: int) -> tuple[paddle.Tensor, Any]:
    dist.reduce(own, dst=0)
    dist.broadcast(own, src=0)
    return own, rows.sum(0)


def all_gather(own: paddle.Tensor, rows: Any, rank: int) -> tuple[paddle.Tensor, Any]:
    parts: list[paddle.Tensor] = []
    dist.all_gather(parts, own)
    return paddle.stack([part.astype("float32") for part in parts]), rows


def reduce_scatter(own: paddle.Tensor, rows: Any, rank: int) -> tuple[paddle.Tensor, Any]:
    result = paddle.empty([2], own.dtype)
    dist.stream.reduce_scatter(result, own)
    return result, rows.sum(0).reshape(-1, 2)[rank]


def alltoall(own: paddle.Tensor, rows: Any, rank: int) -> tuple[paddle.Tensor, Any]:
    result = own.clone()
    dist.stream.alltoall_single(result, own)
    return result, rows[:, 2 * rank : 2 * rank + 2].ravel()


COLLECTIVES: list[Collective] = [all_reduce, broadcast, reduce, all_gather, reduce_scatter, alltoall]
