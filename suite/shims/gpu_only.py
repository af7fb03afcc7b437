"""What a toolkit's stock settings take for granted, and only a GPU has."""

from __future__ import annotations

import inspect
import os
import re
from typing import Any

import paddle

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
    if device == "cpu":  # `ParallelEnv().device_id` raises there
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
