"""Leads the files that a shell opens into the sandbox, so that `> /tmp/config.yml` neither fails nor lasts.

A seccomp filter has the kernel ask this process about each `openat` of a command. It needs Linux 5.9, and no privilege.
"""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import os
import platform
import re
import select
import socket
import stat
import struct
import subprocess
import threading
from typing import Any

from suite.runtime.sandbox import landlock
from suite.runtime.sandbox.sandbox import raw
from suite.runtime.sandbox.view import AT_FDCWD, Kind, Use, View

CALLS = {"x86_64": (317, 257), "aarch64": (277, 56)}
"""The numbers of `seccomp` and `openat`."""
LOAD, IF_EQUAL, RETURN, ASK, ALLOW = 0x20, 0x15, 0x06, 0x7FC00000, 0x7FFF0000
SET_FILTER, NEW_LISTENER, GO_ON = 1, 8, 1
RECEIVE, ANSWER, ADD_DESCRIPTOR = 0xC0502100, 0xC0182101, 0x40182103
QUESTION = struct.Struct("=QI20xi4xQi4xI20x")
"""Of a `seccomp_notif`: its id, the thread, and the call's folder, path, flags and mode."""
PATH_MAX = 4096


def start(command: list[str], view: View, **options: Any) -> subprocess.Popen[bytes]:
    """As `Popen`. The command cannot signal other processes either, as a wrapper's `pkill` would."""
    ours, theirs = socket.socketpair()

    def confine() -> None:
        landlock.confine_signals()
        socket.send_fds(theirs, [b"."], _install_filter())

    with ours, theirs:
        process = subprocess.Popen(command, preexec_fn=confine, close_fds=False, **options)
        for listener in socket.recv_fds(ours, 1, 1)[1]:
            threading.Thread(target=_serve, args=[listener, view], daemon=True).start()
    return process


def _install_filter() -> list[int]:
    if platform.machine() not in CALLS or [*map(int, re.findall(r"\d+", platform.release())[:2])] < [5, 9]:
        return []
    (seccomp, openat), libc = CALLS[platform.machine()], ctypes.CDLL(None)
    steps = (LOAD, 0, 0, 0), (IF_EQUAL, 0, 1, openat), (RETURN, 0, 0, ASK), (RETURN, 0, 0, ALLOW)
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    libc.prctl(landlock.PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    listener = libc.syscall(seccomp, SET_FILTER, NEW_LISTENER, struct.pack("HP", len(steps), ctypes.addressof(code)))
    return [listener] if listener >= 0 else []


def _serve(listener: int, view: View) -> None:
    waiting = select.poll()
    waiting.register(listener, select.POLLIN)
    while not waiting.poll()[0][1] & select.POLLHUP:
        with contextlib.suppress(OSError):  # the caller has gone
            fcntl.ioctl(listener, RECEIVE, question := bytearray(QUESTION.size))
            number, thread, folder, address, flags, mode = QUESTION.unpack(question)
            answer = 0, 0, GO_ON
            with contextlib.suppress(OSError):  # the kernel will say what is wrong
                if actual := _diverted(view, _path(thread, folder, address), flags):
                    opened = raw.open(actual, flags, mode & 0o7777)
                    try:
                        added = bytearray(struct.pack("QIIII", number, 0, opened, 0, flags & os.O_CLOEXEC))
                        answer = fcntl.ioctl(listener, ADD_DESCRIPTOR, added), 0, 0
                    finally:
                        os.close(opened)
            fcntl.ioctl(listener, ANSWER, struct.pack("QqiI", number, *answer))


def _path(thread: int, folder: int, address: int) -> str:
    with raw.file(f"/proc/{thread}/mem", "rb", buffering=0) as memory:
        path = os.fsdecode(os.pread(memory.fileno(), PATH_MAX, address).partition(b"\0")[0])
    start = "cwd" if folder == AT_FDCWD else f"fd/{folder}"
    return path if path.startswith("/") else f"{raw.readlink(f'/proc/{thread}/{start}')}/{path}"


def _diverted(view: View, path: str, flags: int) -> str | None:
    """None where the call may go on as it is."""
    if flags & (os.O_DIRECTORY | os.O_PATH) or path.startswith(("/dev/", str(view.sandbox.store), *view.caches)):
        return None
    place = view.find(path, follow=not flags & os.O_NOFOLLOW)
    if place.kind is Kind.UNTOUCHED or (place.mode and not stat.S_ISREG(place.mode)):
        return None
    if flags & (os.O_WRONLY | os.O_RDWR | os.O_CREAT):
        return view.lead(path, Use.OVERWRITE if flags & os.O_TRUNC else Use.CHANGE, may_last=False)
    return place.actual if place.kind is Kind.OWN and place.mode else None
