"""How much memory this process and its children could have at most."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple


class Room(NamedTuple):
    size: int
    """In bytes, with swap. What other programs use now is not taken off, since they may end."""
    owner: str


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
