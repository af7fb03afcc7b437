"""Batch norm's running variance. cuDNN's is the unbiased one, and that of the CPU and of `SyncBatchNorm` is biased."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import paddle
from paddle.base import core, framework

from suite.patches import Function, Patches


@functools.cache
def is_unbiased(shape: tuple[int, ...] = (2, 1, 2, 2)) -> bool:
    """Found by trying it on one channel, since Paddle leaves only some shapes to cuDNN."""
    signs = (np.arange(math.prod(shape)) % 2 * 2 - 1).astype(np.float32).reshape(shape)
    x = paddle.to_tensor(signs)  # in a wider launch, this is widened too
    mean, variance, scale, bias = (paddle.ones([1], x.dtype) for _ in range(4))
    with paddle.amp.auto_cast(enable=False):
        options = False, 0.0, 1e-5, "NCHW", False, False
        core.eager.ops.batch_norm(x, mean, variance, scale, bias, *options)
    return bool(variance.item() > signs.var(dtype=float) * (1 + 0.5 / signs.size))


def follow(patches: Patches, unbiased: Callable[[paddle.Tensor], bool | None]) -> None:
    """Have each norm keep the kind that `unbiased` names for its running variance, or for None the device's own."""

    @patches.around(paddle._C_ops, "batch_norm")
    def _(kernel: Function, /, x: Any, mean: Any, variance: Any, *rest: Any) -> Any:
        if not (isinstance(x, paddle.Tensor) and x.ndim > 1):
            return kernel(x, mean, variance, *rest)
        testing, momentum, _, layout, use_global_stats, trainable_statistics = rest[2:]
        moves = not (use_global_stats or (testing and not trainable_statistics))
        wanted = unbiased(variance) if moves else None
        shape = x.shape[0], 1, *(x.shape[2:] if layout.startswith("NC") else x.shape[1:-1])
        if wanted is None or (count := math.prod(shape)) < 2 or wanted == is_unbiased(shape):
            return kernel(x, mean, variance, *rest)
        remainder = variance.numpy().astype(float) * np.float32(momentum)
        result = kernel(x, mean, variance, *rest)
        after, factor = variance.numpy(), count / (count - 1) if wanted else (count - 1) / count
        # Not by set_value, after which Paddle would refuse the backward pass.
        after = (remainder + (after - remainder) * factor).astype(after.dtype)
        variance.get_tensor().set(after, framework._current_expected_place())
        return result
