"""What this process's descendants use while some work is done."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import psutil


@dataclass
class Usage:
    seconds: float = 0.0
    cpu: float = 0.0
    memory: int = 0
    """Peak bytes of the proportional set size, which counts a page once however many processes share it."""
    disk: int = 0
    """Peak bytes of the temporary files in which tensors wait."""


def _unnamed_files(process: psutil.Process) -> dict[int, int]:
    found = (path.stat() for path in Path(f"/proc/{process.pid}/fd").iterdir())
    return {each.st_ino: each.st_blocks * 512 for each in found if not each.st_nlink}


def of(work: Callable[[], object], memory: bool = False) -> Usage:
    """Sampling `memory` slows the work down."""
    used, cpu, done = Usage(), dict[int, float](), threading.Event()

    def sample() -> None:
        held, files = 0, {}
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error, OSError):
                cpu[process.pid] = sum(process.cpu_times()[:2])
                held += process.memory_full_info().pss if memory else 0
                files |= _unnamed_files(process)
        used.memory, used.disk = max(used.memory, held), max(used.disk, sum(files.values()))

    def follow() -> None:
        while not done.wait(0.1 if memory else 0.25):
            sample()

    sample()
    before, started = sum(cpu.values()), time.perf_counter()
    (follower := threading.Thread(target=follow, daemon=True)).start()
    work()
    used.seconds = time.perf_counter() - started
    done.set()
    follower.join()
    sample()
    used.cpu = sum(cpu.values()) - before
    return used
