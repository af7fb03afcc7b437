"""Used views, restored for the next launch. Timing makes dozens, and checking a view is far quicker than making one."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Callable, Hashable, Iterator
from pathlib import Path

from suite.views.view import View

Stamps = dict[str, tuple[int, ...]]


class Spares:
    def __init__(self) -> None:
        self._free: dict[Hashable, list[View]] = {}
        self._made: dict[Path, tuple[Hashable, Stamps]] = {}

    def take(self, contents: Hashable, make: Callable[[], View]) -> View:
        if free := self._free.get(contents):
            return free.pop()
        view = make()
        self._made[view.folder] = contents, dict(_stamps(view.root.parent))
        return view

    def give_back(self, view: View) -> None:
        """One to which files were only added is restored. Any other is removed."""
        contents, then = self._made.get(view.folder, (None, {}))
        with contextlib.suppress(OSError):
            now = dict(_stamps(view.root.parent))
            if then and then.items() <= now.items():
                added = map(Path, sorted(now.keys() - then.keys(), reverse=True))
                for path in [*added, *(each for each in view.folder.iterdir() if each != view.root.parent)]:
                    _remove(path)
                self._free.setdefault(contents, []).append(view)
                return
        shutil.rmtree(view.folder, ignore_errors=True)


def _stamps(folder: Path | str) -> Iterator[tuple[str, tuple[int, ...]]]:
    with os.scandir(folder) as entries:
        for entry in entries:
            status = entry.stat(follow_symlinks=False)
            if entry.is_dir(follow_symlinks=False):
                yield entry.path, (status.st_ino, status.st_mode)
                yield from _stamps(entry.path)
            else:
                yield entry.path, (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def _remove(path: Path) -> None:
    if path.is_symlink() or not path.is_dir():
        path.unlink()
        return
    path.chmod(0o700)  # an overlay leaves a folder that even its owner may not list
    for child in path.iterdir():
        _remove(child)
    path.rmdir()
