"""Tells an error that the machine caused, by running out of room, from one of the code under test."""

from __future__ import annotations

import contextlib
import re
import shutil
import traceback
from pathlib import Path
from typing import Literal

from suite.schema.messages import Role

NO_DISK = re.compile(r"No space left on device|Disk quota exceeded")
NO_MEMORY = re.compile(r"^[\w.]*MemoryError\b|^\w+Error: .*(Cannot allocate memory|ResourceExhausted)", re.MULTILINE)
NEARLY_NONE = 2**20
SUITE = Path(__file__).parents[2]
COPYING = tuple(str(SUITE / part) for part in ("trace", "capture/layers.py", "capture/reporter.py"))
"""Where a rank takes memory that it would not take outside the gate."""


def behind(error: BaseException, role: Role, scratch: str) -> Literal["", "memory", "disk"]:
    """A rank whose own training runs out of memory may well have regressed, so that is not excused."""
    whole = "".join(traceback.format_exception(error))  # a toolkit may have wrapped it in an error of its own
    if NO_DISK.search(whole) or (isinstance(error, OSError) and error.errno is None and _is_full(scratch)):
        return "disk"  # NumPy reports a short write with no cause
    ours = role != "rank" or any(f.filename.startswith(COPYING) for f in traceback.extract_tb(error.__traceback__))
    return "memory" if ours and NO_MEMORY.search(whole) else ""


def _is_full(folder: str) -> bool:
    with contextlib.suppress(OSError):
        return shutil.disk_usage(folder).free < NEARLY_NONE
    return False
