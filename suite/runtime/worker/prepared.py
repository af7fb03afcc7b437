"""What a command does to files before it starts its ranks. It is kept, and done again in each launch's sandbox."""

from __future__ import annotations

import fcntl
import os
import shutil
from pathlib import Path

from suite.runtime.sandbox import changes
from suite.runtime.sandbox.copies import LARGEST_COPY
from suite.runtime.sandbox.sandbox import Sandbox
from suite.runtime.sandbox.spares import stamps
from suite.schema.case import Case

Changed = dict[Path, bool]
"""By each absolute path, whether it still exists."""


class Preparation:
    def __init__(self, sandbox: Sandbox) -> None:
        self._sandbox, self._before = sandbox, dict(stamps(sandbox.tree))

    def so_far(self) -> Changed:
        sandbox = self._sandbox
        touched = [*map(Path, changes.touched(sandbox, self._before)), *map(Path, sandbox.logged("wrote"))]
        touched += [sandbox.home / path.relative_to(sandbox.upper) for path in sandbox.upper.rglob("*")]
        return {path: os.path.lexists(path) for path in touched if {"__pycache__", ".git"}.isdisjoint(path.parts)}

    def keep(self, changed: Changed, folder: Path) -> tuple[str, tuple[str, ...]]:
        """Return the folder, which mirrors paths from /, and the paths that were removed."""
        tree = bytes(self._sandbox.tree)
        for path in sorted(path for path in changed if changed[path]):
            kept = folder / path.relative_to("/")
            kept.parent.mkdir(parents=True, exist_ok=True)
            if path.is_symlink():
                kept.symlink_to(os.fsdecode(bytes(path.readlink()).replace(tree, b"")))
            elif path.is_dir():
                kept.mkdir(exist_ok=True)
            elif path.is_file():
                shutil.copy2(path, kept)
                if kept.stat().st_size <= LARGEST_COPY and tree in (text := kept.read_bytes()) and b"\0" not in text:
                    kept.write_bytes(text.replace(tree, b""))
        return str(folder), tuple(str(path) for path in sorted(changed) if not changed[path])


def lay_out(case: Case, mark: Path) -> None:
    """Once for all the workers that share `mark`. Python makes each change, so the sandbox can divert it."""
    started, tree = case.started, case.tree
    assert started
    home = tree.top

    def placed(path: Path) -> Path:
        return tree.root / path.relative_to(home) if path.is_relative_to(home) else path

    with mark.open("a") as done:
        fcntl.lockf(done, fcntl.LOCK_EX)
        if os.fstat(done.fileno()).st_size:
            return
        for name in started.removed:
            _remove(placed(Path(name)))
        for folder, folders, files in os.walk(started.prepared):
            for kept in (Path(folder, name) for name in [*folders, *files]):
                path = placed("/" / kept.relative_to(started.prepared))
                if kept.is_symlink():
                    _remove(path)
                    path.symlink_to(placed(kept.readlink()))
                elif kept.is_dir():
                    path.mkdir(exist_ok=True)
                else:
                    shutil.copy(kept, path)
        done.write("done")


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    elif os.path.lexists(path):
        path.unlink()
