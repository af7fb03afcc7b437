"""A rank's last collectives, in a file of fixed size that outlasts an abort in C++."""

from __future__ import annotations

import contextlib
import functools
import json
import mmap
import os
from pathlib import Path
from typing import NamedTuple

KEPT, SLOT_BYTES = 4096, 512
BACKWARD = "backward"
"""Stands for all that Paddle's reducer calls from C++ during one backward pass."""


class CollectiveCall(NamedTuple):
    order: int
    """Among all of this rank's."""
    group: int
    members: str
    """Its ranks, as `first-last/stride` or a list. For a send or a receive, the two ends."""
    number: int
    """Among this rank's calls to those members. Calls with the same number meet."""
    operation: str
    size: int
    dtype: str
    line: str


def file_of(scratch: str | Path, rank: int) -> Path:
    return Path(scratch, f".collectives-of-rank-{rank}")


def mapped(file: Path) -> mmap.mmap | bytearray:
    """For `write`. Its room is taken at once, since a full disk would end a later write with SIGBUS."""
    try:
        with file.open("w+b") as opened:
            os.posix_fallocate(opened.fileno(), 0, KEPT * SLOT_BYTES)
            return mmap.mmap(opened.fileno(), 0)
    except OSError:  # which is reported by whoever needs the disk
        return bytearray(KEPT * SLOT_BYTES)


def write(slots: mmap.mmap | bytearray, call: CollectiveCall) -> None:
    slot, start = _template(*call[1:3], *call[4:]) % (call.order, call.number), call.order % KEPT * SLOT_BYTES
    if len(slot) <= SLOT_BYTES:
        slots[start : start + SLOT_BYTES] = slot.ljust(SLOT_BYTES)


@functools.lru_cache(KEPT)
def _template(group: int, members: str, operation: str, size: int, dtype: str, line: str) -> bytes:
    """JSON with places for the two counts, which are all that changes from step to step."""
    plain = line.isascii() and line.isprintable()  # else a character may take twelve bytes
    rest = json.dumps([operation, size, dtype, line[-200 if plain else -30 :]])[1:].replace("%", "%%")
    return f'[%d, {group}, "{members}", %d, {rest}'.encode()


def read(content: bytes) -> list[CollectiveCall]:
    calls = []
    for start in filter(content.__getitem__, range(0, len(content), SLOT_BYTES)):  # those that were written
        with contextlib.suppress(ValueError, TypeError):  # cut short
            calls.append(CollectiveCall(*json.loads(content[start : start + SLOT_BYTES])))
    return sorted(calls)


def spelled(ranks: list[int]) -> str:
    """Short for a group of any size, since its ranks are evenly spaced as a rule."""
    stride = ranks[1] - ranks[0] if len(ranks) > 2 else 0
    even = stride > 0 and ranks == list(range(ranks[0], ranks[-1] + 1, stride))
    return f"{ranks[0]}-{ranks[-1]}/{stride}" if even else ",".join(map(str, ranks))


def ranks(members: str) -> list[int]:
    if "/" not in members:
        return list(map(int, members.split(",")))
    first, last, stride = map(int, members.replace("/", "-").split("-"))
    return list(range(first, last + 1, stride))
