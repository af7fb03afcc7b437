"""Keeps a sweep's parallel jobs off each other's devices, and off the machine while one of them is timed."""

from __future__ import annotations

import contextlib
import secrets
import socket
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from filelock import FileLock, Timeout

from suite.runtime.launch import interrupt

LOCKS = "locks"
RETRY = 0.02


class Claims:
    def __init__(self, sweep: Path) -> None:
        self._folder = sweep / LOCKS / socket.gethostname()
        self._folder.mkdir(parents=True, exist_ok=True)

    def _take(self, name: str, held: contextlib.ExitStack) -> bool:
        try:
            held.enter_context(FileLock(self._folder / name).acquire(blocking=False))
        except Timeout:
            return False
        return True

    def _wait_for(self, name: str, held: contextlib.ExitStack) -> None:
        while not self._take(name, held):
            _pause()

    @contextlib.contextmanager
    def cores(self, alone: bool) -> Iterator[None]:
        """Jobs enter through one door. A job that must be alone keeps it shut, and waits for those inside to leave."""
        with contextlib.ExitStack() as door, contextlib.ExitStack() as inside:
            self._wait_for("door", door)
            if alone:
                for other in self._folder.glob("inside-*"):
                    self._wait_for(other.name, inside)
                    inside.close()
            else:
                self._wait_for(f"inside-{secrets.token_hex(8)}", inside)
                door.close()
            yield

    @contextlib.contextmanager
    def devices(self, kind: str, visible: Sequence[str], needed: int) -> Iterator[list[str]]:
        """All at once or none, so that two jobs never hold half each."""
        while True:
            with contextlib.ExitStack() as held:
                claimed: list[str] = []
                for device in visible:
                    if len(claimed) < needed and self._take(f"{kind}-{device.replace('/', '_')}", held):
                        claimed.append(device)
                if len(claimed) == needed:
                    yield claimed
                    return
            _pause()


def _pause() -> None:
    interrupt.check()
    time.sleep(RETRY)
