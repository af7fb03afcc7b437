"""What Paddle's process group has on a GPU, and does not pass on to a custom device: batches, and the average."""

from __future__ import annotations

import ctypes
import functools
import os
from typing import Any

from paddle.base import core

from suite.patches import Patches

NCCL_WITH_AVERAGE = 21000


def supply(patches: Patches) -> None:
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
