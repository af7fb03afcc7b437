"""Ending every process that a worker started, even one that left its session or lost its parent."""

from __future__ import annotations

import contextlib
import ctypes
import os
import shutil
import signal
import sys
import tempfile
from collections.abc import Collection
from pathlib import Path

PR_SET_PDEATHSIG, PR_SET_CHILD_SUBREAPER = 1, 36


def die_with_parent(number: int = signal.SIGKILL) -> None:
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, number)


def adopt_orphans() -> None:
    """A descendant whose parent ends becomes this process's child, where it would have become init's."""
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1)


def kill_children(spare: Collection[int] = ()) -> None:
    """For a process that adopts orphans: each generation that it kills hands it the next."""
    spared = set(spare)
    while victims := _children() - spared:
        for pid in victims:
            try:
                os.kill(pid, signal.SIGKILL)
            except PermissionError:  # it has become another user's, as under sudo
                spared.add(pid)
        for pid in victims - spared:
            os.waitpid(pid, 0)
            # The batches that a data loader's worker had ready outlive it.
            for batch in Path("/dev/shm").glob(f"paddle_{pid}_*"):
                batch.unlink(missing_ok=True)


def _children() -> set[int]:
    """Only a parent may ask the kernel about a process's end, and asking leaves it as it is."""
    found = set()
    for pid in map(int, filter(str.isdecimal, os.listdir("/proc"))):  # noqa: PTH208 - several times faster
        with contextlib.suppress(ChildProcessError):
            os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
            found.add(pid)
    return found


def fork_under_keeper() -> str:
    """Return in a child, with a new temporary folder. The parent stays to clean up after it, even after SIGKILL."""
    adopt_orphans()
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])  # until there is someone to remove the folder
    scratch = tempfile.mkdtemp(prefix="suite-")
    if not (child := os.fork()):
        die_with_parent(signal.SIGTERM)
        adopt_orphans()
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
        return scratch
    status = 1
    try:
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    finally:
        clean_up(scratch)
        os._exit(status if status >= 0 else 128 - status)


def clean_up(scratch: str) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    kill_children()
    shutil.rmtree(scratch, ignore_errors=True)
