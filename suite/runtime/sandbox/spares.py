"""Used sandboxes, restored for the next launch. Timing makes dozens, and checking is far quicker than making."""

from __future__ import annotations

import contextlib
import shutil
from collections.abc import Callable, Hashable, Iterator
from pathlib import Path

from suite.runtime.sandbox.sandbox import Sandbox, raw

Stamps = dict[str, tuple[int, ...]]


class Spares:
    def __init__(self) -> None:
        self._free: dict[Hashable, list[Sandbox]] = {}
        self._made: dict[Path, tuple[Hashable, Stamps]] = {}

    def take(self, contents: Hashable, make: Callable[[], Sandbox]) -> Sandbox:
        if free := self._free.get(contents):
            return free.pop()
        sandbox = make()
        self._made[sandbox.folder] = contents, dict(stamps(sandbox.tree))
        return sandbox

    def give_back(self, sandbox: Sandbox) -> None:
        """One to which files were only added is restored. Any other is removed."""
        contents, then = self._made.get(sandbox.folder, (None, {}))
        with contextlib.suppress(OSError):
            now = dict(stamps(sandbox.tree))
            if then and then.items() <= now.items():
                added = map(Path, sorted(now.keys() - then.keys(), reverse=True))
                for path in [*added, *(each for each in sandbox.folder.iterdir() if each != sandbox.tree)]:
                    _remove(path)
                self._free.setdefault(contents, []).append(sandbox)
                return
        shutil.rmtree(sandbox.folder, ignore_errors=True)


def stamps(folder: Path | str) -> Iterator[tuple[str, tuple[int, ...]]]:
    with raw.scandir(folder) as entries:
        for entry in entries:
            status = entry.stat(follow_symlinks=False)
            if entry.is_dir(follow_symlinks=False):
                yield entry.path, (status.st_ino, status.st_mode)
                yield from stamps(entry.path)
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
