"""Python's half of the device's streams. It also has Paddle's group for custom devices do as NCCL's does.

Each pair of ranks has a stream of its own for `send` and `recv`, and a send in a batch meets only a receive in a batch.
`is_completed` and `query` never say true the first time. A copy to or from the host has done with the host's side when
it returns. The suite's own waits do not count as the program's.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import paddle
from paddle.base import core
from paddle.distributed.communication import group as groups

from suite import callers
from suite.patches import Patches

COLLECTIVE = re.compile(r"all_?(reduce|gather|to_?all)|reduce(_scatter)?|broadcast|scatter|gather|barrier|send|recv")
"""The methods of a process group that communicate."""
AVERAGING, POINT_TO_POINT, POLLING, WATCHING = 1, 2, 4, 8  # as in races.h

_plugin: Any = None
_listeners: list[Callable[[str, int], None]] = []
_last_tasks: defaultdict[Any, dict[int | None, Any]] = defaultdict(dict)
"""By process group, and then by stream: a peer's, or None for the collectives'."""


def supply(patches: Patches) -> None:
    global _plugin
    _plugin = ctypes.CDLL(f"{os.environ['CUSTOM_DEVICE_ROOT']}/libvirtual.so")
    _plugin.VirtualEndBatch.restype = ctypes.c_char_p
    _plugin.VirtualConnect(ctypes.pythonapi.PyGILState_GetThisThreadState, *_CALLBACKS)
    patches.set(core.ProcessGroupCustom, "_start_coalescing", lambda group: _plugin.VirtualStartBatch())
    patches.set(core.ProcessGroupCustom, "_end_coalescing", _end_batch)
    for name in filter(COLLECTIVE.match, dir(core.ProcessGroup)):
        patches.set(core.ProcessGroupCustom, name, functools.partialmethod(_communicate, name))
    for owner, name in (
        (core.task, "is_completed"),
        (core.CustomDeviceEvent, "query"),
        (core.CustomDeviceStream, "query"),
    ):
        patches.around(owner, name)(_poll)
    patches.set(groups, "_sync_comm_stream", _await_group)
    _answer_for_cuda(patches)

    @patches.around(paddle.device.Stream, "__init__")
    def _(construct: Any, stream: Any, /, *arguments: Any, **options: Any) -> None:
        construct(stream, *arguments, **options)
        if "stream_base" not in options:  # which only stands for a stream that there is already
            _plugin.VirtualNewStream(stream.device.get_device_id(), ctypes.c_void_p(stream.stream_base.raw_stream))


def _answer_for_cuda(patches: Patches) -> None:
    """The older names, which scripts for GPUs wait by. A process uses one device, so its number is left out."""
    general, cuda = paddle.device, paddle.device.cuda
    patches.set(cuda, "synchronize", lambda device=None: general.synchronize())
    patches.set(cuda, "current_stream", lambda device=None: general.current_stream())
    patches.set(cuda, "Stream", lambda device=None, priority=None: general.Stream())
    patches.set(cuda, "Event", general.Event)
    patches.set(cuda, "stream_guard", general.stream_guard)


def watching() -> contextlib.AbstractContextManager[None]:
    """For the suite's own reads and waits, which must neither race with the program's nor put them in order."""
    return _mode(WATCHING) if _plugin else contextlib.nullcontext()


def on_race(listener: Callable[[str, int], None]) -> None:
    """It is told what raced, and at which address, before the program gets an error that it might swallow."""
    _listeners.append(listener)


def ignore_races() -> None:
    """In a process that is not under test."""
    if _plugin:
        _plugin.VirtualConnect(None, None, None)


@contextlib.contextmanager
def _mode(bits: int) -> Iterator[None]:
    before = _plugin.VirtualAddMode(bits)
    try:
        yield
    finally:
        _plugin.VirtualSetMode(before)


def _tell_line(text: int, room: int) -> None:
    line = str(callers.line() or "").encode(errors="replace")[1 - room :] + b"\0"
    ctypes.memmove(text, line, len(line))


def _hear_race(text: bytes, address: int) -> None:
    for listener in _listeners:
        listener(text.decode(errors="replace"), address)


_CALLBACKS = (
    ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_size_t)(_tell_line),
    ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_void_p)(_hear_race),
)


def _communicate(group: Any, name: str, /, *arguments: Any, **options: Any) -> Any:
    def averages(value: Any) -> bool:
        return isinstance(value, core.ReduceOp) and value == core.ReduceOp.AVG

    def passed(value: Any) -> Any:
        """Paddle is asked for a sum, which the device is told to take as an average."""
        return core.ReduceOp.SUM if averages(value) else value

    given, paired = [*arguments, *options.values()], name.startswith(("send", "recv"))
    with _mode(AVERAGING * any(map(averages, given)) | POINT_TO_POINT * paired):
        method = getattr(core.ProcessGroup, name)
        task = method(group, *map(passed, arguments), **{key: passed(value) for key, value in options.items()})
    if not name.endswith("on_calc_stream"):
        _last_tasks[group][given[1] if paired else None] = task
        if task.is_sync():
            task.wait()
    return task


def _end_batch(group: Any, tasks: Any = None) -> None:
    if error := _plugin.VirtualEndBatch():
        raise RuntimeError(error.decode(errors="replace"))


def _poll(query: Any, subject: Any) -> bool:
    with _mode(POLLING):
        return query(subject)


def _await_group(tensor: paddle.Tensor, ring_id: int = 0) -> None:
    """For `dist.wait(..., use_calc_stream=False)`, whose kernel only a GPU has."""
    for task in _last_tasks[paddle.distributed.get_group(ring_id).process_group].values():
        task.wait()
    paddle.device.current_stream().synchronize()
