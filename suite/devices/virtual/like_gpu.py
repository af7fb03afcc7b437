"""What Paddle gives a GPU and not a custom device: a place in its lists of devices, and what NCCL can do."""

from __future__ import annotations

import inspect
import pkgutil
from typing import Any

from paddle.base import core

from suite.devices.kinds import VIRTUAL
from suite.devices.virtual import experts, streams
from suite.patches import Patches

NCCL_WITH_AVERAGE = 21000


def supply() -> None:
    patches = Patches("the virtual device")
    _admit(patches)
    experts.supply(patches)
    streams.supply(patches)
    # Asked before any average, and only a GPU build has it.
    patches.set(core, "nccl_version", lambda: NCCL_WITH_AVERAGE)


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
