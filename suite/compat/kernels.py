"""Distributed layers' kernels that exist only for GPU, made of collectives that Gloo has."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import nn
from paddle.distributed import collective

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


def global_mean(x: paddle.Tensor, axes: list[int]) -> paddle.Tensor:
    """Over all ranks' samples."""
    count = _summed(paddle.full([1], math.prod(x.shape[axis] for axis in axes), x.dtype))
    return SumOverRanks.apply(x.sum(axes, keepdim=True)) / count


def _synchronised_forward(norm: nn.Layer, given: paddle.Tensor) -> paddle.Tensor:
    x = given.astype("float64")  # float32 sums are 21% off at 32 x 224 x 224
    channel = 1 if norm._data_format.startswith("NC") else x.ndim - 1
    shape = [-1 if axis == channel else 1 for axis in range(x.ndim)]
    weight, bias, mean, variance = (
        tensor.astype("float64").reshape(shape) for tensor in (norm.weight, norm.bias, norm._mean, norm._variance)
    )
    axes = [axis for axis in range(x.ndim) if axis != channel]
    mean = global_mean(x, axes) if norm.training else mean
    x = x - mean
    if norm.training:
        variance = global_mean(x.square(), axes)  # Paddle's running variance is the biased one
        momentum = float(np.float32(norm._momentum))  # as Paddle's kernels take it, also in float64
        for running, now in (norm._mean, mean), (norm._variance, variance):
            running.set_value(momentum * running + (1 - momentum) * now.detach().flatten().astype(given.dtype))
    return (x * ((variance + norm._epsilon).rsqrt() * weight) + bias).astype(given.dtype)


def sync_batch_norm(patches: Patches) -> None:
    patches.set(nn.SyncBatchNorm, "forward", _synchronised_forward)


class _Concatenate(paddle.autograd.PyLayer):
    @staticmethod
    def forward(context: Any, tensor: paddle.Tensor, group: Any) -> paddle.Tensor:
        context.group = group
        parts: list[paddle.Tensor] = []
        dist.all_gather(parts, tensor, group=group)
        return paddle.concat(parts, axis=-1)

    @staticmethod
    def backward(context: Any, gradient: paddle.Tensor) -> paddle.Tensor:
        return paddle.split(gradient, context.group.nranks, axis=-1)[context.group.rank].clone()


def _concatenate(tensor: paddle.Tensor, group: Any = None) -> paddle.Tensor:
    return _Concatenate.apply(tensor, group or collective._get_default_group())


def _look_up(kernel: Any, table: paddle.Tensor, index: paddle.Tensor, start_index: int = 0, **options: Any) -> Any:
    """Rows of this rank's slice, and zeros for the others. The CPU kernel's float64 gradient is wrong."""
    if table.dtype != paddle.float64:
        return kernel(table, index, start_index, **options)
    rows = (index - start_index).clip(0, table.shape[0] - 1)
    return nn.functional.embedding(rows, table) * (rows == index - start_index).unsqueeze(-1).astype(table.dtype)


def tensor_parallel(patches: Patches) -> None:
    gloo, operations = paddle.base.core.ProcessGroupGloo, dist.fleet.layers.mpu.mp_ops
    patches.set(gloo, "all_reduce_on_calc_stream", lambda group, tensor, op: group.all_reduce(tensor, op, True))
    for kernels in paddle._C_ops, paddle._legacy_C_ops:
        patches.set(kernels, "c_identity", lambda tensor, *attributes: tensor.clone())
    patches.set(operations, "_c_concat", _concatenate)
    patches.around(operations, "_c_lookup_table")(_look_up)
