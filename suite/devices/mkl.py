"""Intel's matrix library, which Paddle's x86 builds bring with them and load at their first product of matrices."""

from __future__ import annotations

import contextlib
import ctypes
import functools
from pathlib import Path

import paddle


@functools.cache
def library() -> ctypes.CDLL | None:
    with contextlib.suppress(OSError):
        return ctypes.CDLL(str(Path(paddle.__file__).with_name("libs") / "libmklml_intel.so"))
    return None


def buffered() -> int:
    """Bytes of its scratch space. Each of an executor's threads takes 8 MiB at whichever step first gives it work."""
    if (statistic := getattr(library(), "mkl_serv_mem_stat", None)) is None:
        return 0
    statistic.restype = ctypes.c_int64
    return statistic(ctypes.byref(ctypes.c_int()))
