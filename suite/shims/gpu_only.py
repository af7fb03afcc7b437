"""What a toolkit's stock settings take for granted, and only a GPU has."""

from __future__ import annotations

import os
import re
from types import SimpleNamespace
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle.distributed.fleet.utils import tensor_fusion_helper
from paddle.nn import functional

from suite import callers
from suite.patches import Function, Patches

CHECKS = re.compile(r"_?check_(gpu|cuda|device)")
"""Paddle's toolkits each have such a function, which ends the program if `use_gpu` is set and there is none."""
ATTENTION_FLAGS = {"FLAGS_cudnn_deterministic": False, "FLAGS_flash_attn_version": 2}
"""Paddle reads them on its way to the kernel, and only a CUDA build has them."""


def gpu_names(patches: Patches) -> None:
    """`gpu` means the case's device. All other code that asks for CUDA is still told that there is none."""
    device = paddle.get_device().partition(":")[0]
    # All code calls the two functions, so the shim counts as used only where it gives another answer.
    instead, asking = SimpleNamespace(), Patches("gpu_names")
    patches.set(instead, "answer", lambda answer: answer)

    def set_device(select: Function, device_name: Any = None, **named: Any) -> Any:
        asked = named.get("device", device_name)
        names_gpu = isinstance(asked, str) and re.fullmatch(r"(gpu|cuda)(:\d+)?", asked)
        return select(instead.answer(device) if names_gpu else asked)

    def has_cuda(ask: Function) -> bool:
        frame = callers.nearest()
        return instead.answer(True) if frame and CHECKS.fullmatch(frame.f_code.co_name) else ask()

    for owner in paddle, paddle.device:
        asking.around(owner, "set_device")(set_device)
        asking.around(owner, "is_compiled_with_cuda")(has_cuda)
    if device == "cpu":  # these raise there
        patches.set(paddle.device, "synchronize", lambda device=None: None)
        local_rank = int(os.environ.get("PADDLE_LOCAL_RANK", 0))
        for name in "device_id", "dev_id":
            patches.set(paddle.distributed.ParallelEnv, name, property(lambda _: local_rank))


def fused_rms_norm(patches: Patches) -> None:
    """The result, and the reciprocal of each row's root mean square. Both are computed in float32 at least."""

    def kernel(x: paddle.Tensor, scale: paddle.Tensor, epsilon: float) -> tuple[paddle.Tensor, paddle.Tensor]:
        with paddle.amp.auto_cast(enable=False):
            wide = x if x.dtype == paddle.float64 else x.astype("float32")
            inverse = paddle.rsqrt(wide.square().mean(-1, keepdim=True) + epsilon)
            return (wide * inverse * scale.astype(wide.dtype)).astype(scale.dtype), inverse.squeeze(-1)

    patches.set(paddle._C_ops, "fused_rms_norm_ext", kernel)


def flashmask(patches: Patches) -> None:
    """Attention over [batch, position, head, width], in which each key lists the queries that do not see it."""

    def kernel(query: Any, key: Any, value: Any, rows: Any, *options: Any) -> tuple[Any, ...]:
        _, dropout, causal, _, testing, _ = options
        with paddle.amp.auto_cast(enable=False):
            wide, heads = "float64" if query.dtype == paddle.float64 else "float32", query.shape[2]
            q, k, v = (each.astype(wide).transpose([0, 2, 1, 3]) for each in (query, key, value))
            hidden = _hidden(rows.numpy(), q.shape[2], causal)
            seen = paddle.to_tensor(~hidden.repeat(heads // hidden.shape[1], 1)).astype(wide)
            k, v = (each.repeat_interleave(heads // each.shape[1], 1) for each in (k, v))
            scores = paddle.matmul(q, k, transpose_y=True) / q.shape[-1] ** 0.5 + (seen - 1) * 1e30
            weights = functional.dropout(functional.softmax(scores) * seen, dropout, training=not testing)
            output = paddle.matmul(weights, v).transpose([0, 2, 1, 3]).astype(query.dtype)
            return output, None, scores.detach().logsumexp(-1), None

    def get_flags(get: Function, flags: Any) -> Any:
        return {flags[0]: ATTENTION_FLAGS[flags[0]]} if len(flags) == 1 and flags[0] in ATTENTION_FLAGS else get(flags)

    patches.set(paddle._C_ops, "flashmask_attention", kernel)
    for owner in () if paddle.is_compiled_with_cuda() else (paddle, paddle.base.framework):
        Patches("attention's flags").around(owner, "get_flags")(get_flags)  # apart, since all code reads flags


def _hidden(rows: NDArray[Any], queries: int, causal: bool) -> NDArray[np.bool_]:
    """By batch, head, query and key."""
    query, keys = np.arange(queries)[:, None], rows.shape[2]
    bounds: list[Any] = list(np.moveaxis(rows[:, :, None], -1, 0))
    if len(bounds) == (1 if causal else 2):  # the ranges reach the edges
        bounds[1:1] = [queries] if causal else [queries, 0]
    ranges = [(start <= query) & (query < end) for start, end in zip(bounds[::2], bounds[1::2], strict=True)]
    return np.any(ranges, axis=0) | (causal & (query + keys - queries < np.arange(keys)))


def fused_buffers(patches: Patches) -> None:
    """Sharding with `split_param` keeps its tensors in aligned buffers, and sums each rank's stretch of them."""

    def reduce_scatter(group: Any, share: paddle.Tensor, whole: paddle.Tensor, operation: Any, *_: Any) -> Any:
        total, size = whole.detach().clone().reshape([-1]), int(share.size)
        task = group.all_reduce(total, operation, True)
        task.wait()
        share.copy_(total[group.rank() * size : (group.rank() + 1) * size].reshape(share.shape), True)
        return task

    patches.set(tensor_fusion_helper, "get_current_device_type", lambda: "cpu")
    patches.set(tensor_fusion_helper, "alignment", tensor_fusion_helper.alignment | {"cpu": 256})
    for name in "reduce_scatter_tensor", "reduce_scatter_tensor_on_calc_stream":
        patches.set(paddle.base.core.ProcessGroupGloo, name, reduce_scatter)
