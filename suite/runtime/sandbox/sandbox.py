"""What a worker is told of its sandbox, and the journal in which it answers."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Literal

Event = Literal["entered", "read", "wrote", "downloaded", "withheld"]
raw = SimpleNamespace(**vars(os), file=open)
"""The calls as they were before a worker diverted them. Whatever serves a diverted call uses only these."""
_turns: dict[int, threading.RLock] = {}


@dataclass(frozen=True)
class Sandbox:
    base: Path
    """The folder of all the job's sandboxes."""
    folder: Path
    home: Path
    """The top of the working tree."""
    in_place: bool = False
    """The worker's writes are real, and the sandbox keeps each file as it was before."""
    noted: frozenset[str] = frozenset()
    """The files of the repository whose reading is logged."""

    @property
    def tree(self) -> Path:
        """Stands for `/`."""
        return self.folder / "tree"

    @property
    def root(self) -> Path:
        return self.tree / self.home.relative_to("/")

    @property
    def origin(self) -> Path:
        """Every link to the working tree leads through here, so that one mount can divert them all."""
        return self.base / "origin" / "tree"

    @property
    def aside(self) -> Path:
        """For what is kept from servers."""
        return self.folder / "aside"

    @property
    def upper(self) -> Path:
        """Where an overlay puts what is written through a link."""
        return self.folder / "upper"

    def log(self, event: Event, path: str = "") -> None:
        with raw.file(self.folder / "journal", "a") as journal:
            journal.write(json.dumps([event, path]) + "\n")

    def logged(self, event: Event) -> list[str]:
        found = []
        # A killed worker may leave half a line.
        with contextlib.suppress(OSError, ValueError), raw.file(self.folder / "journal") as journal:
            for line in journal:
                found.append(json.loads(line))
        return [path for kind, path in found if kind == event]

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        """Among processes and threads. A fork inherits neither kind of lock."""
        with _turns.setdefault(os.getpid(), threading.RLock()), raw.file(self.folder / "lock", "a") as lock:
            fcntl.lockf(lock, fcntl.LOCK_EX)
            yield
