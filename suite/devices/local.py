"""The device that a process trains on, and what can be measured of it."""

from __future__ import annotations

import ctypes
import os
import resource
from pathlib import Path
from typing import Any

import paddle

from suite.case import Case

_libc = ctypes.CDLL(None)
_SCHEDULER = Path("/proc/thread-self/schedstat")


class _HeapInfo(ctypes.Structure):
    _fields_ = [
        (name, ctypes.c_size_t)
        for name in ("arena", "chunks", "fast", "maps", "mapped", "unused", "fast_free", "used", "free", "top")
    ]


def select(case: Case, exact: bool) -> None:
    """Settle the device. `exact` asks for kernels that the reference can repeat."""
    if case.device == "gpu" and exact:
        os.environ["NVIDIA_TF32_OVERRIDE"] = "0"  # read by cuBLAS and cuDNN themselves, so it holds for any Paddle
        paddle.set_flags({"FLAGS_cudnn_deterministic": True, "FLAGS_embedding_deterministic": 1})
    paddle.set_device(case.device)  # under the launcher, "gpu" is this rank's own device


def place(case: Case) -> Any:
    return paddle.CUDAPlace(paddle.distributed.ParallelEnv().device_id) if case.device == "gpu" else paddle.CPUPlace()


def synchronize(case: Case) -> None:
    if case.device == "gpu":
        paddle.device.synchronize()


def memory(case: Case) -> tuple[int, int]:
    """Bytes at the peak, and bytes allocated now."""
    if case.device == "gpu":
        return paddle.device.cuda.max_memory_allocated(), paddle.device.cuda.memory_allocated()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    if not hasattr(_libc, "mallinfo2"):  # glibc before 2.33
        return peak, peak
    # The heap's own count shows a small leak at once, where the resident size first fills the heap's holes.
    _libc.mallinfo2.restype = _HeapInfo
    heap = _libc.mallinfo2()
    return peak, heap.used + heap.mapped


def queued() -> float:
    """Seconds for which this thread has been ready to run and had no core."""
    return int(_SCHEDULER.read_bytes().split()[1]) / 1e9 if _SCHEDULER.exists() else 0.0
