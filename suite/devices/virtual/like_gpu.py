"""What Paddle gives a GPU and not a custom device: a place in its lists of devices, its flags, and what NCCL can do."""

from __future__ import annotations

import importlib
import inspect
import pkgutil
from typing import Any

import paddle
from paddle.base import core

from suite.devices import cuda, switches
from suite.devices.kinds import VIRTUAL
from suite.devices.virtual import experts, streams
from suite.patches import Function, Patches

NCCL_WITH_AVERAGE = 21000


def supply() -> None:
    patches = Patches("the virtual device")
    _admit(patches)
    experts.supply(patches)
    streams.supply(patches)
    cuda.supply_flags(patches)
    for name in "conv2d", "conv3d":
        patches.around(paddle._C_ops, name)(_convolve)
    if switches.is_on("attention"):
        _prefer_fused_attention(patches)
    # Asked before any average, and only a GPU build has it.
    patches.set(core, "nccl_version", lambda: NCCL_WITH_AVERAGE)


def _convolve(kernel: Function, /, *arguments: Any) -> Any:
    if all(paddle.get_flags(["FLAGS_cudnn_exhaustive_search", "FLAGS_cudnn_deterministic"]).values()):
        raise ValueError("As on a GPU, FLAGS_cudnn_exhaustive_search and FLAGS_cudnn_deterministic cannot both be on.")
    return kernel(*arguments)


def _prefer_fused_attention(patches: Patches) -> None:
    """Paddle then chooses as it does for an A100: by the type, or in `flash_attention` whatever the type."""
    flash = importlib.import_module("paddle.nn.functional.flash_attention")

    @patches.around(flash, "_select_sdp")
    def _(select: Function, /, width: int) -> str:
        with Patches("the virtual device") as brief:
            brief.around(paddle, "get_device")(lambda ask: ask().replace(VIRTUAL, "gpu"))
            return select(width)

    if chooser := getattr(paddle.nn.functional, "sdpa", None):
        patches.set(chooser, "check_cuda_is_available", lambda: True)
        patches.set(chooser, "get_device_capability", lambda number: (8, 0))
        backends = paddle.nn.attention.sdpa
        patches.set(backends, "_backend_enabled", dict.fromkeys(backends._backend_enabled, True))


FLEET = "paddle.distributed.fleet"
LISTS = {
    "paddle.amp.auto_cast:": "_is_custom_device_bfloat16_supported",
    "paddle.optimizer.fusion_utils:": "alignment",
    f"{FLEET}.utils.tensor_fusion_helper:": "alignment",
    f"{FLEET}.meta_parallel.sharding.group_sharded_utils:": "cvt_to_device",
    f"{FLEET}.meta_optimizers.dygraph_optimizer.hybrid_parallel_optimizer:HybridParallelClipGrad": "_comm_and_clip",
}


def _admit(patches: Patches) -> None:
    """Paddle's Python knows some devices by name. This lets the virtual one in where it lets `npu` in, and no further.

    Each list is changed in place, since other modules of Paddle have already imported it.
    """
    for path, name in LISTS.items():
        try:
            owner = pkgutil.resolve_name(path)
            holder = getattr(owner, name)
        except (ImportError, AttributeError):  # not in this release
            continue
        if isinstance(holder, dict):
            holder[VIRTUAL] = holder["gpu"]
        else:  # the name is a constant of a function's code, and all else in it stays Paddle's
            function = inspect.unwrap(holder)
            function.__code__ = function.__code__.replace(co_consts=_renamed(function.__code__.co_consts))
        patches.set(owner, name, holder)


def _renamed(constant: Any) -> Any:
    if isinstance(constant, tuple):
        return tuple(map(_renamed, constant))
    return VIRTUAL if constant == "npu" else constant
