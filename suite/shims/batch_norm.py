"""The kernel of `SyncBatchNorm`, which exists only for GPU, made of collectives that Gloo has."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist

from suite.patches import Patches


def _summed(tensor: paddle.Tensor) -> paddle.Tensor:
    total = tensor.detach().clone()
    if dist.get_world_size() > 1:
        dist.all_reduce(total)
    return total


class SumOverRanks(paddle.autograd.PyLayer):
    @staticmethod
    def forward(context: Any, tensor: paddle.Tensor) -> paddle.Tensor:
        return _summed(tensor)

    @staticmethod
    def backward(context: Any, gradient: paddle.Tensor) -> paddle.Tensor:
        return _summed(gradient)


def _global_mean(x: paddle.Tensor, axes: list[int], by_size: bool) -> paddle.Tensor:
    """Over all ranks' samples. Unless `by_size`, each rank weighs the same, however many it has."""
    own = paddle.full([1], math.prod(x.shape[axis] for axis in axes), x.dtype)
    count = _summed(own)
    weight = 1.0 if by_size else count / (own * dist.get_world_size())
    return SumOverRanks.apply(x.sum(axes, keepdim=True) * weight) / count


def _kernel(by_size: bool, given: paddle.Tensor, *arguments: Any) -> tuple[paddle.Tensor | None, ...]:
    tensors, (is_test, momentum, epsilon, layout, use_global_stats, trainable_statistics) = arguments[:4], arguments[4:]
    training = not (use_global_stats or (is_test and not trainable_statistics))
    x = given.astype("float64")  # float32 sums are 21% off at 32 x 224 x 224
    channel = 1 if layout.startswith("NC") else x.ndim - 1
    shape = [-1 if axis == channel else 1 for axis in range(x.ndim)]
    mean, variance, weight, bias = (tensor.astype("float64").reshape(shape) for tensor in tensors)
    axes = [axis for axis in range(x.ndim) if axis != channel]
    mean = _global_mean(x, axes, by_size) if training else mean
    x = x - mean
    if training:
        variance = _global_mean(x.square(), axes, by_size)  # Paddle's running variance is the biased one
        momentum = float(np.float32(momentum))  # as Paddle's kernels take it, also in float64
        for running, now in zip(tensors[:2], (mean, variance), strict=True):
            with paddle.amp.auto_cast(enable=False):
                running.set_value(momentum * running + (1 - momentum) * now.detach().flatten().astype(running.dtype))
    return (x * ((variance + epsilon).rsqrt() * weight) + bias).astype(given.dtype), *tensors[:2], None, None, None


def sync_batch_norm(patches: Patches) -> None:
    """As on GPU, where the statistics are a mean of the ranks' means."""
    patches.set(paddle._C_ops, "sync_batch_norm_", functools.partial(_kernel, False))


def uneven_batch_norm(patches: Patches) -> None:
    """That is wrong where the ranks' batches differ in size, so this takes the kernel's place on any device."""
    patches.set(paddle._C_ops, "sync_batch_norm_", functools.partial(_kernel, True))
