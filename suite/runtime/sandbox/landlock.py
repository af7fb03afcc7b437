"""Having the kernel refuse the writes that cannot be diverted, such as another program's. It needs no privilege."""

from __future__ import annotations

import contextlib
import ctypes
import os
import struct
from collections.abc import Iterable
from pathlib import Path

CREATE_RULESET, ADD_RULE, RESTRICT_SELF = 444, 445, 446
ASK_VERSION, PATH_BENEATH, PR_SET_NO_NEW_PRIVS = 1, 1, 38
WRITING = 0b11_1101_1111_0010
"""Writing to a file, removing or moving anything, and making anything but a socket."""
MOVING, TRUNCATING, SIGNALS = 1 << 13, 1 << 14, 2


def version() -> int:
    """Zero if it is of no use. The first forbids moving a file to another folder; the second came with Linux 5.19."""
    found = ctypes.CDLL(None).syscall(CREATE_RULESET, None, ctypes.c_size_t(0), ASK_VERSION)
    return found if found >= 2 else 0


def drop_privileges() -> None:
    """Those that a program such as `sudo` would gain. The kernel demands it of a thread that restricts itself."""
    ctypes.CDLL(None).prctl(PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0)))


def confine(writable: Iterable[Path | str]) -> None:
    """For good, and for every process that this one starts. It must have only one thread."""
    if version():
        _restrict(WRITING | (TRUNCATING if version() >= 3 else 0), writable)


def confine_signals() -> None:
    """To this process and those that it starts. It needs Linux 6.12."""
    if version() >= 6:
        _restrict(MOVING, ["/"], SIGNALS)  # every layer forbids moving a file, unless it says otherwise


def _restrict(rights: int, writable: Iterable[Path | str], scopes: int = 0) -> None:
    libc = ctypes.CDLL(None)
    ruleset = libc.syscall(CREATE_RULESET, struct.pack("QQQ", rights, 0, scopes), ctypes.c_size_t(24), 0)
    for folder in writable:
        with contextlib.suppress(OSError):
            descriptor = os.open(folder, os.O_PATH | os.O_DIRECTORY)
            libc.syscall(ADD_RULE, ruleset, PATH_BENEATH, struct.pack("=Qi", rights, descriptor), 0)
            os.close(descriptor)
    drop_privileges()
    libc.syscall(RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)
