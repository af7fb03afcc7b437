"""What a command does to files before it starts its ranks. It is kept, and done again in each launch's sandbox."""

from __future__ import annotations

import contextlib
import fcntl
import os
import shutil
import stat
from collections.abc import Iterator
from pathlib import Path

from suite.runtime.sandbox.copies import LARGEST_COPY, is_ours
from suite.runtime.sandbox.sandbox import Sandbox
from suite.schema.case import Case

Changed = dict[Path, bool]
"""By each path as the command sees it, whether it still exists."""


class Changes:
    def __init__(self, sandbox: Sandbox, root: Path) -> None:
        """`root` is where this process sees the repository."""
        self._sandbox, self._root = sandbox, root
        self._before = dict(self._stamps())

    def _stamps(self) -> Iterator[tuple[Path, object]]:
        for layer, place in (self._sandbox.root, self._root), (self._sandbox.upper, self._root):
            for folder, folders, files in os.walk(layer):
                folders[:] = [name for name in folders if name not in ("__pycache__", ".git")]
                for path in (Path(folder, name) for name in [*folders, *files]):
                    with contextlib.suppress(OSError):
                        status = path.lstat()
                        stamp = None if stat.S_ISDIR(status.st_mode) else (status.st_ino, status.st_ctime_ns)
                        yield place / path.relative_to(layer), stamp

    def so_far(self) -> Changed:
        now = dict(self._stamps())
        touched = [path for path in self._before | now if self._before.get(path, False) != now.get(path, False)]
        return {path: os.path.lexists(path) for path in touched if not is_ours(self._sandbox, path)}

    def keep(self, changed: Changed, folder: Path) -> tuple[str, tuple[str, ...]]:
        """Return the folder, which mirrors the working tree's paths from /, and the paths that were removed."""
        seen, real = bytes(self._root), bytes(self._sandbox.home)
        names = {path: Path(os.fsdecode(bytes(path).replace(seen, real, 1))) for path in sorted(changed)}
        for path in (path for path in names if changed[path]):
            kept = folder / names[path].relative_to("/")
            kept.parent.mkdir(parents=True, exist_ok=True)
            if path.is_symlink():
                kept.symlink_to(os.fsdecode(bytes(path.readlink()).replace(seen, real)))
            elif path.is_dir():
                kept.mkdir(exist_ok=True)
            elif path.is_file():
                shutil.copy2(path, kept)
                if seen != real and kept.stat().st_size <= LARGEST_COPY and b"\0" not in (text := kept.read_bytes()):
                    kept.write_bytes(text.replace(seen, real))
        return str(folder), tuple(str(name) for path, name in names.items() if not changed[path])


def lay_out(case: Case, mark: Path) -> None:
    """Once for all the workers that share `mark`. Python makes each change, so the sandbox can divert it."""
    started, tree = case.started, case.tree
    assert started
    home = Path(tree.home or tree.root)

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
