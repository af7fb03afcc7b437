"""What fleet's tensor- and sequence-parallel layers call, and the CPU build lacks. Their own code still runs."""

from __future__ import annotations

from typing import Any

import paddle
import paddle.distributed as dist
from paddle import nn
from paddle.distributed.fleet.meta_parallel import tensor_parallel as wrapper
from paddle.distributed.fleet.utils import hybrid_parallel_util

from suite.patches import Function, Patches
from suite.shims.gloo import GLOO

HAVE_STREAM_FORMS = "all_reduce", "all_gather", "all_gather_into_tensor", "broadcast", "reduce", "reduce_scatter_tensor"


class _Concatenate(paddle.autograd.PyLayer):
    @staticmethod
    def forward(context: Any, tensor: paddle.Tensor, group: Any) -> paddle.Tensor:
        context.group = group
        parts: list[paddle.Tensor] = []
        dist.all_gather(parts, tensor, group=group)
        return paddle.concat(parts, axis=-1)

    @staticmethod
    def backward(context: Any, gradient: paddle.Tensor) -> paddle.Tensor:
        return _split(gradient, context.group.rank, context.group.nranks)


class _SumOfSlices(paddle.autograd.PyLayer):
    """Every rank goes on alike from the sum, so each holds its whole gradient."""

    @staticmethod
    def forward(context: Any, tensor: paddle.Tensor, group: Any) -> paddle.Tensor:
        total = tensor.clone()
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(context: Any, gradient: paddle.Tensor) -> paddle.Tensor:
        return gradient


def _concatenate(tensor: paddle.Tensor, rank: int, nranks: int, ring_id: int, *flags: bool) -> paddle.Tensor:
    return _Concatenate.apply(tensor, dist.get_group(ring_id))


def _split(tensor: paddle.Tensor, rank: int, nranks: int, ring_id: int = 0, *flags: bool) -> paddle.Tensor:
    return paddle.split(tensor, nranks, axis=-1)[rank].clone()


def _cross_entropy(
    logits: paddle.Tensor, label: paddle.Tensor, ignore_index: int, ring_id: int, rank: int, nranks: int
) -> tuple[paddle.Tensor, paddle.Tensor]:
    """Over a vocabulary of which each rank scores a slice. Gives the softmax and the loss."""
    group, width = dist.get_group(ring_id), logits.shape[-1]
    largest = logits.detach().max(-1, keepdim=True)
    dist.all_reduce(largest, dist.ReduceOp.MAX, group)
    shifted = logits - largest
    total = _SumOfSlices.apply(shifted.exp().sum(-1, keepdim=True), group)
    is_label = paddle.arange(rank * width, (rank + 1) * width, dtype=label.dtype) == label
    picked = _SumOfSlices.apply(
        paddle.where(is_label, shifted, paddle.zeros_like(shifted)).sum(-1, keepdim=True), group
    )
    return (shifted.exp() / total).detach(), (total.log() - picked) * (label != ignore_index).astype(logits.dtype)


def _with_named_attributes(kernel: Function, tensors: int) -> Function:
    """Paddle 2 passes each attribute after its name."""

    def call(*arguments: Any) -> Any:
        named = dict(zip(arguments[tensors::2], arguments[tensors + 1 :: 2], strict=True))
        return kernel(*arguments[:tensors], **{name: each for name, each in named.items() if "use_" not in name})

    return call


def _reduce_scatter(group: Any, out: paddle.Tensor, tensor: paddle.Tensor, op: Any, sync_op: bool = True) -> Any:
    total = tensor.detach().clone()
    task = group.all_reduce(total, op, True)
    out.get_tensor().set(total.numpy().reshape(group.size(), *out.shape)[group.rank()], paddle.CPUPlace())
    return task


def _synchronous(name: str) -> Function:
    return lambda group, *arguments: getattr(group, name)(*arguments, True)


def _past_the_device_check(broadcast: Function, /, *arguments: Any, **options: Any) -> Any:
    """It refuses the CPU by name, though it needs only a place to put the inputs."""
    with Patches("tensor_parallel") as patches:
        patches.set(paddle, "get_device", lambda: "xpu:0")
        patches.set(paddle, "XPUPlace", lambda index: paddle.CPUPlace())
        return broadcast(*arguments, **options)


def kernels(patches: Patches) -> None:
    patches.set(GLOO, "reduce_scatter_tensor", _reduce_scatter)
    for name in HAVE_STREAM_FORMS:
        patches.set(GLOO, f"{name}_on_calc_stream", _synchronous(name))
    supplied: dict[str, tuple[Function, int]] = {
        "c_concat": (_concatenate, 1),
        "c_split": (_split, 1),
        "c_softmax_with_cross_entropy": (_cross_entropy, 2),
    }
    for name, (kernel, tensors) in supplied.items():
        patches.set(paddle._C_ops, name, kernel)
        patches.set(paddle._legacy_C_ops, name, _with_named_attributes(kernel, tensors))
    for interface in paddle._C_ops, paddle._legacy_C_ops:
        patches.set(interface, "c_identity", lambda tensor, *attributes: tensor.clone())
    for module in wrapper, hybrid_parallel_util:
        patches.around(module, "broadcast_input_data")(_past_the_device_check)


def embedding_fp64(patches: Patches) -> None:
    """The CPU kernel's float64 gradient is wrong. This gives the rows of the rank's slice, and zeros for the others."""

    @patches.around(paddle._C_ops, "c_embedding")
    def _(kernel: Function, /, table: paddle.Tensor, index: paddle.Tensor, start: int, *rest: Any) -> paddle.Tensor:
        if table.dtype != paddle.float64:
            return kernel(table, index, start, *rest)
        rows = (index - start).clip(0, table.shape[0] - 1)
        return nn.functional.embedding(rows, table) * (rows == index - start).unsqueeze(-1).astype(table.dtype)
