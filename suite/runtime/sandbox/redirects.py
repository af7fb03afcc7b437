"""Diverting the files that other programs open, such as by a shell's `>`.

The kernel stops each such call and asks a thread of ours, which opens the sandbox's file and hands it over. The rule
is inherited from the thread that starts the program, so the worker's own threads are not slowed.
"""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import os
import re
import stat
import struct
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from suite.patches import Function
from suite.runtime.sandbox.calls import WRITING, opening
from suite.runtime.sandbox.files import AT_FDCWD, Files
from suite.runtime.sandbox.landlock import drop_privileges
from suite.runtime.sandbox.sandbox import raw

MACHINES = {"x86_64": (0xC000003E, 317, 257), "aarch64": (0xC00000B7, 277, 56)}
"""The kernel's name for each, and its numbers for `seccomp` and `openat`."""
LOAD, IF_EQUAL, IF_ANY_BIT, RETURN, ASK, ALLOW = 0x20, 0x15, 0x45, 0x06, 0x7FC00000, 0x7FFF0000
SET_FILTER, NEW_LISTENER, GO_ON = 1, 8, 1
RECEIVE, ANSWER, HAND_OVER = 0xC0502100, 0xC0182101, 0x40182103
QUESTION = struct.Struct("=QI20xi4xQi4xI20x")
"""Its id, the process, and the call's folder, path, flags and mode."""


class Starter:
    def __init__(self, files: Files, reading: bool = False) -> None:
        """Diverting `reading` too suits a process that has nothing else to do: each answer needs Python's lock."""
        self._files, self._reading, self._tree = files, reading, f"{files.sandbox.tree}/"
        self._threads: dict[int, ThreadPoolExecutor] = {}
        """By process, since a fork has none of its parent's."""

    def run(self, start: Function, /, *arguments: Any, **options: Any) -> Any:
        if not is_possible() or threading.current_thread().name.startswith(__name__):
            return start(*arguments, **options)
        try:
            if not (thread := self._threads.get(os.getpid())):
                thread = self._threads[os.getpid()] = ThreadPoolExecutor(1, __name__)
                if (listener := thread.submit(_filter, self._reading).result()) >= 0:
                    threading.Thread(target=self._serve, args=[listener], daemon=True).start()
            started = thread.submit(start, *arguments, **options)
        except RuntimeError:  # the interpreter is ending
            return start(*arguments, **options)
        return started.result()

    def _serve(self, listener: int) -> None:
        while True:
            with contextlib.suppress(FileNotFoundError, InterruptedError):  # the one who asked has been killed
                fcntl.ioctl(listener, RECEIVE, question := bytearray(QUESTION.size))
                number, *call = QUESTION.unpack(question)
                try:
                    answer = self._open(listener, number, *call)
                except OSError as error:
                    answer = 0, -(error.errno or 1), 0
                fcntl.ioctl(listener, ANSWER, struct.pack("=QqiI", number, *answer))

    def _open(
        self, listener: int, number: int, pid: int, folder: int, address: int, flags: int, mode: int
    ) -> tuple[int, int, int]:
        """The call's result, its error, and whether the kernel should make it after all."""
        try:
            with raw.file(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
                name = os.fsdecode(os.pread(memory.fileno(), 4096, address).partition(b"\0")[0])
            start = "cwd" if folder == AT_FDCWD else f"fd/{folder}"
            path = name if name.startswith("/") else f"{raw.readlink(f'/proc/{pid}/{start}')}/{name}"
        except (OSError, OverflowError):
            return 0, 0, GO_ON
        # A child interpreter's own bookkeeping may be under the lock that leading a path needs.
        if path.startswith(f"{self._files.sandbox.base}/") and not path.startswith(self._tree):
            return 0, 0, GO_ON
        use, follow = opening(flags)
        led = self._files.lead(path, use, follow)
        kind = stat.S_IFMT(self._files.find(path).mode)
        if led == path or not led.startswith(self._tree) or kind not in (0, stat.S_IFREG) or flags & os.O_PATH:
            return 0, 0, GO_ON
        descriptor = raw.open(led, flags, mode & 0o7777)
        try:
            handed = bytearray(struct.pack("=QIIII", number, 0, descriptor, 0, flags & os.O_CLOEXEC))
            return fcntl.ioctl(listener, HAND_OVER, handed), 0, 0
        finally:
            os.close(descriptor)


def is_possible() -> bool:
    system = os.uname()
    return system.machine in MACHINES and tuple(map(int, re.findall(r"\d+", system.release)[:2])) >= (5, 9)


def _filter(reading: bool) -> int:
    """For this thread. Return the descriptor on which the kernel asks, or -1, as where a parent answers already."""
    machine, seccomp, openat = MACHINES[os.uname().machine]
    program = [
        *((LOAD, 0, 0, 4), (IF_EQUAL, 0, 5, machine)),
        *((LOAD, 0, 0, 0), (IF_EQUAL, 0, 3, openat)),
        *((LOAD, 0, 0, 32), (IF_ANY_BIT, 0, 0 if reading else 1, WRITING)),
        *((RETURN, 0, 0, ASK), (RETURN, 0, 0, ALLOW)),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in program))
    drop_privileges()
    described = struct.pack("HP", len(program), ctypes.addressof(code))
    return ctypes.CDLL(None).syscall(seccomp, SET_FILTER, NEW_LISTENER, described)
