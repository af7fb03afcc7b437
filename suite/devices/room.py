"""How much memory this process and its children could have at most, and how a device says that it has no more."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Literal, NamedTuple

FULL = re.compile(
    r"Out of memory error on .*?available memory is only [\d.]+\w*|Out of memory error on [\w: ]+"
    r"|cudaErrorMemoryAllocation|CUDA_ERROR_OUT_OF_MEMORY|CU[A-Z]+_STATUS_ALLOC_FAILED"
    r"|(?i:cuda (error|failure)).{0,20}out of memory"
)
"""From Paddle's allocator, or from a library that takes memory by itself."""
BUSY = re.compile(r"(is|are|is/are) busy or unavailable|cudaErrorDevicesUnavailable")
"""Another process has the device, whose compute mode is EXCLUSIVE_PROCESS."""


class Room(NamedTuple):
    size: int
    """In bytes, with swap. What other programs use now is not taken off, since they may end."""
    owner: str


def lack(said: str) -> Literal["", "turn", "room"]:
    """What a device did not give a process that has said this."""
    return "turn" if BUSY.search(said) else "room" if FULL.search(said) else ""


def host(root: Path = Path("/")) -> Room:
    """The machine's memory, or less where a container or a Slurm job is limited by its control group."""
    fields = (line.split() for line in (root / "proc/meminfo").read_text().splitlines())
    sizes = {name: int(number) * 1024 for name, number, *_ in fields}
    swap = sizes["SwapTotal:"]
    rooms = [Room(sizes["MemTotal:"] + swap, "this machine has")]
    rooms += [Room(limit + swap, "this control group may use") for limit in _limits(root)]
    return min(rooms, key=lambda room: room.size)


def _limits(root: Path) -> Iterator[int]:
    """Those of the process's own group and of all above it. A container sees its own group as the topmost."""
    groups = root / "proc/self/cgroup"
    for line in groups.read_text().splitlines() if groups.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, name = ("memory", "memory.limit_in_bytes") if controllers else ("", "memory.max")
        own = PurePosixPath(path.lstrip("/"))
        for group in own, *own.parents:
            with contextlib.suppress(OSError, ValueError):  # not mounted there, or "max"
                yield int((root / "sys/fs/cgroup" / mount / group / name).read_text())
