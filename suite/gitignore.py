"""Keeps what the suite writes out of `git status`, without touching a file of the user's."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from pathlib import Path

from suite import git


def add(folder: Path, names: Iterable[str]) -> None:
    """Give a folder a `.gitignore` for those names, unless it has one, or it is a folder that the user commits."""
    with contextlib.suppress(OSError):
        file = folder / ".gitignore"
        if not (file.exists() or Path.cwd().is_relative_to(folder.resolve()) or git.ask(folder, "ls-files")):
            lines = ["# Written by paddle-regression-suite.", *(f"/{name}" for name in (file.name, *names))]
            file.write_text("\n".join(lines) + "\n", encoding="utf-8")
