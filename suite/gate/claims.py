"""Keeps a sweep's parallel jobs off each other's GPUs, and off the machine while one of them is timed."""

from __future__ import annotations

import contextlib
import fcntl
import socket
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

from suite.runtime.launch import interrupt

LOCKS = "locks"
RETRY = 0.05


class Claims:
    def __init__(self, sweep: Path) -> None:
        self._folder = sweep / LOCKS
        self._folder.mkdir(exist_ok=True)

    def _try(self, name: str, mode: int) -> IO[str] | None:
        """Closing the file, or dying, releases the lock."""
        file = (self._folder / f"{socket.gethostname()}-{name}").open("a+")
        try:
            fcntl.flock(file, mode | fcntl.LOCK_NB)
        except BlockingIOError:
            file.close()
            return None
        return file

    def cores(self, alone: bool) -> IO[str]:
        while (file := self._try("cores", fcntl.LOCK_EX if alone else fcntl.LOCK_SH)) is None:
            _pause()
        return file

    @contextlib.contextmanager
    def gpus(self, visible: Sequence[str], needed: int) -> Iterator[list[str]]:
        """All at once or none, so that two jobs never hold half each."""
        while True:
            with contextlib.ExitStack() as held:
                claimed: list[str] = []
                for device in visible:
                    if len(claimed) < needed and (file := self._try(f"gpu-{device.replace('/', '_')}", fcntl.LOCK_EX)):
                        held.enter_context(file)
                        claimed.append(device)
                if len(claimed) == needed:
                    yield claimed
                    return
            _pause()


def _pause() -> None:
    interrupt.check()
    time.sleep(RETRY)
