"""Which of Paddle's collectives give right answers here, with no shim."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import paddle
import paddle.distributed as dist

from suite.messages import Remark

DTYPES = "float32", "float64", "float16", "bfloat16", "int64"
Trial = Callable[[paddle.Tensor, int], tuple[paddle.Tensor, list[float]]]
"""Given [1, 1] on rank 0 and [2, 2] on rank 1, and the rank: what came out, and what should have."""


def _all_reduce(own: paddle.Tensor, rank: int) -> tuple[paddle.Tensor, list[float]]:
    dist.all_reduce(own)
    return own, [3, 3]


def _broadcast(own: paddle.Tensor, rank: int) -> tuple[paddle.Tensor, list[float]]:
    dist.broadcast(own, src=1)
    return own, [2, 2]


def _reduce(own: paddle.Tensor, rank: int) -> tuple[paddle.Tensor, list[float]]:
    dist.reduce(own, dst=0)
    dist.broadcast(own, src=0)
    return own, [3, 3]


def _all_gather(own: paddle.Tensor, rank: int) -> tuple[paddle.Tensor, list[float]]:
    parts: list[paddle.Tensor] = []
    dist.all_gather(parts, own)
    return paddle.concat([part.astype("float32") for part in parts]), [1, 1, 2, 2]


def _reduce_scatter(own: paddle.Tensor, rank: int) -> tuple[paddle.Tensor, list[float]]:
    result = own.clone()
    dist.reduce_scatter(result, [own, own])
    return result, [3, 3]


def _alltoall(own: paddle.Tensor, rank: int) -> tuple[paddle.Tensor, list[float]]:
    result = own.clone()
    dist.stream.alltoall_single(result, own)
    return result, [1, 2]


TRIALS: list[Trial] = [_all_reduce, _broadcast, _reduce, _all_gather, _reduce_scatter, _alltoall]


def collectives() -> Iterator[Remark]:
    """On each of two ranks: `right`, `wrong` or `missing`, for each collective and dtype."""
    dist.init_parallel_env()
    rank = dist.get_rank()
    for trial in TRIALS:
        for dtype in DTYPES:
            try:
                result, expected = trial(paddle.full([2], rank + 1, "float32").astype(dtype), rank)
                answer = "right" if result.astype("float32").tolist() == expected else "wrong"
            except Exception:
                answer = "missing"
            yield Remark(f"{trial.__name__.lstrip('_')} {dtype}", answer)
