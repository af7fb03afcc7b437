"""What a toolkit's stock settings take for granted, and only a GPU has."""

from __future__ import annotations

import os
import re
from types import SimpleNamespace
from typing import Any

import paddle
from paddle.distributed.fleet.utils import tensor_fusion_helper

from suite import callers
from suite.devices import attention, cuda
from suite.patches import Function, Patches

CHECKS = re.compile(r"_?check_(gpu|cuda|device)")
"""Paddle's toolkits each have such a function, which ends the program if `use_gpu` is set and there is none."""


def gpu_names(patches: Patches) -> None:
    """`gpu` means the case's device. All other code that asks for CUDA is told that there is none, by any build."""
    device = paddle.get_device().partition(":")[0]
    # All code calls the two functions, so the shim counts as used only where it gives another answer.
    instead, asking = SimpleNamespace(), Patches("gpu_names")
    patches.set(instead, "answer", lambda answer: answer)

    def set_device(select: Function, device_name: Any = None, **named: Any) -> Any:
        asked = named.get("device", device_name)
        names_gpu = isinstance(asked, str) and re.fullmatch(r"(gpu|cuda)(:\d+)?", asked)
        return select(instead.answer(device) if names_gpu else asked)

    def has_cuda(ask: Function) -> bool:
        if not (frame := callers.nearest()):
            return ask()
        wanted = bool(CHECKS.fullmatch(frame.f_code.co_name))
        return wanted if wanted == ask() else instead.answer(wanted)

    cuda.supply_flags(asking)
    for owner in paddle, paddle.device:
        asking.around(owner, "set_device")(set_device)
    for owner in (paddle, paddle.device, paddle.base, *[paddle.base.core] * paddle.is_compiled_with_cuda()):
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
    """And the other kernels of fused attention."""
    attention.supply(patches)
    cuda.supply_flags(Patches("CUDA's flags"))  # apart, since all code reads flags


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
