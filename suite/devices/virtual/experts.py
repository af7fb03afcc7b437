"""The operators `global_scatter` and `global_gather`, which take tokens to the ranks of their experts and back.

Paddle does not tell a custom device's kernels for them which group is meant, and its own crash for want of one. So they
are supplied here, where the group is still known.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist

from suite.patches import Patches


def supply(patches: Patches) -> None:
    patches.set(paddle._legacy_C_ops, "global_scatter", functools.partial(_operator, True))
    patches.set(paddle._legacy_C_ops, "global_gather", functools.partial(_operator, False))


def _operator(outward: bool, x: paddle.Tensor, own: paddle.Tensor, held: paddle.Tensor, *options: Any) -> paddle.Tensor:
    group = dist.get_group(options[options.index("ring_id") + 1])
    return _Move.apply(x, outward, group, *(counts.numpy().reshape(group.nranks, -1) for counts in (own, held)))


class _Move(paddle.autograd.PyLayer):
    @staticmethod
    def forward(context: Any, x: paddle.Tensor, outward: bool, *route: Any) -> paddle.Tensor:
        context.back = not outward, *route
        return _move(x, outward, *route)

    @staticmethod
    def backward(context: Any, gradient: paddle.Tensor) -> paddle.Tensor:
        return _move(gradient, *context.back)


def _move(x: paddle.Tensor, outward: bool, group: Any, own: Any, held: Any) -> paddle.Tensor:
    """Counts are by rank, then by expert, and tokens travel in that order. At their experts they lie by expert."""
    by_expert = np.argsort(np.repeat(np.indices(held.shape)[1].ravel(), held.ravel()), kind="stable")
    sent, received = (own, held) if outward else (held, own)
    # A rank may have no token to send or to receive, and Paddle moves no empty tensor: so each part gains a row.
    rows = np.insert(np.arange(sent.sum()) if outward else np.argsort(by_expert), sent.sum(1).cumsum(), x.shape[0])
    padded = paddle.concat([x, paddle.zeros([1, x.shape[1]], x.dtype)]).index_select(paddle.to_tensor(rows))
    sizes = received.sum(1) + 1
    arrived = paddle.empty([sizes.sum(), x.shape[1]], x.dtype)
    dist.alltoall_single(arrived, padded, (sent.sum(1) + 1).tolist(), sizes.tolist(), group)
    tokens = np.delete(np.arange(sizes.sum()), sizes.cumsum() - 1)
    return arrived.index_select(paddle.to_tensor(tokens[by_expert] if outward else tokens))
