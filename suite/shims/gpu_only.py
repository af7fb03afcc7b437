"""What a toolkit's stock settings take for granted, and only a GPU has."""

from __future__ import annotations

import inspect
import os
import re
from typing import Any

import paddle
from paddle.distributed.fleet.utils import tensor_fusion_helper

from suite.patches import Function, Patches

CHECKS = re.compile(r"_?check_(gpu|cuda|device)")
"""Paddle's toolkits each have such a function, which ends the program if `use_gpu` is set and there is none."""


def gpu_names(patches: Patches) -> None:
    """`gpu` means the case's device. All other code that asks for CUDA is still told that there is none."""
    device = paddle.get_device().partition(":")[0]

    def set_device(select: Function, device_name: Any = None, **named: Any) -> Any:
        asked = named.get("device", device_name)
        return select(device if isinstance(asked, str) and re.fullmatch(r"(gpu|cuda)(:\d+)?", asked) else asked)

    def has_cuda(ask: Function) -> bool:
        frame = inspect.currentframe()
        while frame and frame.f_globals.get("__name__", "").startswith("suite."):
            frame = frame.f_back
        return bool(frame and CHECKS.fullmatch(frame.f_code.co_name)) or ask()

    for owner in paddle, paddle.device:
        patches.around(owner, "set_device")(set_device)
        patches.around(owner, "is_compiled_with_cuda")(has_cuda)
    if device == "cpu":  # these raise there
        patches.set(paddle.device, "synchronize", lambda device=None: None)
        for name in "device_id", "dev_id":
            patches.set(paddle.distributed.ParallelEnv, name, property(lambda _: int(os.environ["PADDLE_LOCAL_RANK"])))


def fused_rms_norm(patches: Patches) -> None:
    """The result, and the reciprocal of each row's root mean square. Both are computed in float32 at least."""

    def kernel(x: paddle.Tensor, scale: paddle.Tensor, epsilon: float) -> tuple[paddle.Tensor, paddle.Tensor]:
        with paddle.amp.auto_cast(enable=False):
            wide = x if x.dtype == paddle.float64 else x.astype("float32")
            inverse = paddle.rsqrt(wide.square().mean(-1, keepdim=True) + epsilon)
            return (wide * inverse * scale.astype(wide.dtype)).astype(scale.dtype), inverse.squeeze(-1)

    patches.set(paddle._C_ops, "fused_rms_norm_ext", kernel)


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
