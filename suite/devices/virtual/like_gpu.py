"""What Paddle gives a GPU and not a custom device: a place in its lists of devices, batched sends, and the average."""

from __future__ import annotations

import ctypes
import functools
import inspect
import os
import pkgutil
from typing import Any

from paddle.base import core

from suite.devices.kinds import VIRTUAL
from suite.devices.virtual import experts
from suite.patches import Patches

NCCL_WITH_AVERAGE = 21000


def supply() -> None:
    patches = Patches("the virtual device")
    _admit(patches)
    experts.supply(patches)
    group = core.ProcessGroupCustom
    # Unless the device knows where a batch of sends and receives ends, a ring of them deadlocks.
    patches.set(group, "_start_coalescing", _start_batch)
    patches.set(group, "_end_coalescing", _end_batch)
    for name in dir(core.ProcessGroup):
        if name.startswith(("all_reduce", "reduce")):
            patches.set(group, name, functools.partialmethod(_reduce, name))
    # Asked before any average, and only a GPU build has it.
    patches.set(core, "nccl_version", lambda: NCCL_WITH_AVERAGE)


@functools.cache
def _plugin() -> ctypes.CDLL:
    plugin = ctypes.CDLL(f"{os.environ['CUSTOM_DEVICE_ROOT']}/libvirtual.so")
    plugin.VirtualEndBatch.restype = ctypes.c_char_p
    return plugin


def _start_batch(group: Any) -> None:
    _plugin().VirtualStartBatch()


def _end_batch(group: Any, tasks: Any = None) -> None:
    if error := _plugin().VirtualEndBatch():
        raise RuntimeError(error.decode())


def _reduce(group: Any, name: str, *arguments: Any, **options: Any) -> Any:
    """Paddle is asked for a sum, which the device is told to take as an average."""

    def passed(value: Any) -> Any:
        if isinstance(value, core.ReduceOp) and value == core.ReduceOp.AVG:
            _plugin().VirtualAverage(True)
            return core.ReduceOp.SUM
        return value

    try:
        method = getattr(core.ProcessGroup, name)
        return method(group, *map(passed, arguments), **{key: passed(value) for key, value in options.items()})
    finally:
        _plugin().VirtualAverage(False)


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
