"""The device that a process trains on, and what can be measured of it."""

from __future__ import annotations

import ctypes
import resource
import warnings
from pathlib import Path
from typing import Any

import paddle
from paddle.base import core

from suite.devices import cuda, mkl
from suite.devices.kinds import VIRTUAL
from suite.devices.virtual import like_gpu, streams
from suite.patches import Patches
from suite.schema.case import Case
from suite.trace.formats import HALF

_libc = ctypes.CDLL(None)
_SCHEDULER = Path("/proc/thread-self/schedstat")


class _HeapInfo(ctypes.Structure):
    _fields_ = [
        (name, ctypes.c_size_t)
        for name in ("arena", "chunks", "fast", "maps", "mapped", "unused", "fast_free", "used", "free", "top")
    ]


def select(case: Case, exact: bool) -> None:
    """Settle the device. `exact` asks for kernels that the reference can repeat."""
    if case.device == VIRTUAL:
        like_gpu.supply()
    if case.device in ("gpu", VIRTUAL) and exact:
        cuda.make_exact(Patches("exact kernels"))
    paddle.set_device(case.device)  # with no number, the name means the one that this process was given


def place(case: Case) -> Any:
    return paddle.device._convert_to_place(case.device)


def await_computation(case: Case) -> None:
    """The current stream alone. To wait for the whole device would make up for a `wait` that the program lacks."""
    if case.device != "cpu":
        with streams.watching():
            paddle.device.current_stream(place(case)).synchronize()


def lacks_half_precision(case: Case) -> str | None:
    """Why the device cannot compute in the case's precision. Paddle would only warn, and go on in float32."""
    if (dtype := HALF.get(case.precision)) is None:
        return None
    if case.device == "cpu":
        return f"precision={case.precision} needs an accelerator: autocast does nothing on CPU. Try device={VIRTUAL}."
    with paddle.base.dygraph.guard(place(case)), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        ones = paddle.ones([2, 2], "float32")
        with paddle.amp.auto_cast(dtype=dtype):
            if paddle.matmul(ones, ones).dtype == ones.astype(dtype).dtype:
                return None
    said = "".join(f" {warning.message}" for warning in caught)
    return f"device={case.device} cannot do precision={case.precision}: Paddle would compute in float32.{said}"


def memory(case: Case) -> tuple[int, int]:
    """Bytes at the peak, and bytes allocated now."""
    if case.device != "cpu":
        asked = "Allocated", place(case).get_device_id()
        return core.device_memory_stat_peak_value(*asked), core.device_memory_stat_current_value(*asked)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    if not hasattr(_libc, "mallinfo2"):  # glibc before 2.33
        return peak, peak
    # The heap's own count shows a small leak at once, where the resident size first fills the heap's holes.
    _libc.mallinfo2.restype = _HeapInfo
    heap = _libc.mallinfo2()
    return peak, heap.used + heap.mapped - mkl.buffered()


def empty_cache() -> None:
    """Leave to other processes the device's memory that no tensor holds."""
    getattr(paddle.device, "empty_cache", paddle.device.cuda.empty_cache)()


def queued() -> float:
    """Seconds for which this thread has been ready to run and had no core."""
    return int(_SCHEDULER.read_bytes().split()[1]) / 1e9 if _SCHEDULER.exists() else 0.0
