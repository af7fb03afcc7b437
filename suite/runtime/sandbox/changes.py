"""What a launch did to the files, from its sandbox as it was and as it is."""

from __future__ import annotations

import contextlib
import os
import stat
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from suite.runtime.sandbox.files import Files, stands_for
from suite.runtime.sandbox.sandbox import Sandbox
from suite.runtime.sandbox.spares import Stamps, stamps


class Changes(NamedTuple):
    """By paths from the top of the repository, or absolute ones outside it."""

    written: set[str]
    """Or deleted."""
    deleted: set[str]


def touched(sandbox: Sandbox, then: Stamps) -> set[str]:
    """The absolute paths that may have changed in a sandbox, whichever program changed them."""
    differing = {path for path, _ in then.items() ^ dict(stamps(sandbox.tree)).items()}
    names = {path: path.removeprefix(str(sandbox.tree)) for path in differing}
    home = str(sandbox.home)
    return {name for path, name in names.items() if not (stands_for(path) or "").endswith(name.removeprefix(home))}


def between(before: Sandbox, after: Sandbox | None, paths: Iterable[str]) -> Changes:
    """Without `after`, the files as they really are."""
    found, sides = {}, (Files(before), Files(after) if after else None)
    for path in paths:
        old, new = (_state(files, path) for files in sides)
        if old != new and (new is None or new[0] != stat.S_IFDIR) and "__pycache__" not in path:
            found[Path(path)] = new is None
    folders = {folder for path in found for folder in path.parents}
    names = {shown(before, path): gone for path, gone in found.items() if path not in folders}
    return Changes(set(names), {name for name, gone in names.items() if gone})


def shown(sandbox: Sandbox, path: Path | str) -> str:
    return str(path).removeprefix(f"{sandbox.home}/")


def _state(files: Files | None, path: str) -> tuple[object, ...] | None:
    with contextlib.suppress(OSError):
        status = os.lstat(actual := files.find(path, follow=False).actual if files else path)
        if stat.S_ISLNK(status.st_mode):
            return stat.S_IFLNK, Path(actual).readlink()
        return (stat.S_IFDIR,) if stat.S_ISDIR(status.st_mode) else (status.st_mode, status.st_size, status.st_mtime_ns)
    return None
