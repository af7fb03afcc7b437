"""What a worker is told of its sandbox, and the journal in which it answers."""

from __future__ import annotations

import contextlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

Event = Literal["entered", "read", "wrote", "read outside", "wrote outside"]
"""Outside the sandbox, that is, in the working tree itself."""
ORIGIN = "origin"
"""Every link to the working tree leads through `origin/tree`, so that one mount can divert them all."""


@dataclass(frozen=True)
class Sandbox:
    store: Path
    """The folder of all the job's sandboxes. Links that lead into it are ours."""
    folder: Path
    home: Path
    """The top of the working tree."""
    in_place: bool = False
    """The worker runs in the working tree, and the sandbox keeps each file as it was before the worker wrote it."""
    noted: frozenset[str] = frozenset()
    """The files whose reading is logged."""

    @property
    def root(self) -> Path:
        return self.folder / "around" / (self.home.name or "top")

    @property
    def origin(self) -> Path:
        return self.store / ORIGIN / "tree"

    @property
    def upper(self) -> Path:
        """Where an overlay puts what is written through a link."""
        return self.folder / "upper"

    def log(self, event: Event, name: str = "") -> None:
        with (self.folder / "journal").open("a") as journal:
            journal.write(json.dumps([event, name]) + "\n")

    def logged(self, event: Event) -> list[str]:
        found = []
        with contextlib.suppress(OSError, ValueError):  # a killed worker may leave half a line
            for line in (self.folder / "journal").read_text().splitlines():
                found.append(json.loads(line))
        return [name for kind, name in found if kind == event]
