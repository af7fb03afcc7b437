"""Python's audit hook tells of each write before it happens, in time to put a copy in the place of a link."""

from __future__ import annotations

import contextlib
import os
import sys
import tempfile
import threading
from pathlib import Path
from typing import Any

from suite.runtime.sandbox import copies
from suite.runtime.sandbox.sandbox import Event, Sandbox

WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT
PATHS: dict[str, list[tuple[int, int | None]]] = {
    # Which of an event's arguments are paths, each with the one that is the descriptor of the folder it starts from.
    "open": [(0, None)],
    "os.chdir": [(0, None)],
    "os.chmod": [(0, 2)],
    "os.link": [(1, 3)],
    "os.mkdir": [(0, 2)],
    "os.remove": [(0, 1)],
    "os.rename": [(0, 2), (1, 3)],
    "os.rmdir": [(0, 1)],
    "os.scandir": [(0, None)],
    "os.symlink": [(1, 2)],
    "os.truncate": [(0, None)],
    "os.utime": [(0, 3)],
    "shutil.rmtree": [(0, None)],
    "sqlite3.connect": [(0, None)],
}
LOOKING = "os.chdir", "os.scandir"
UNLINKING = "os.remove", "os.rename"
OF_CONTENT = "open", "os.remove", "os.rename", "os.truncate"


class WriteHook:
    def __init__(self, sandbox: Sandbox, mounted: bool) -> None:
        self._sandbox, self._mounted = sandbox, mounted
        self._noted = {Path(name).name for name in sandbox.noted}
        self._scratch = Path(tempfile.gettempdir())
        self._busy: set[int] = set()
        self._logged: set[tuple[Event, str]] = set()
        self._lock = threading.RLock()
        os.register_at_fork(after_in_child=lambda: setattr(self, "_lock", threading.RLock()))

    def install(self) -> None:
        def hook(event: str, arguments: tuple[Any, ...]) -> None:
            if event in PATHS and (thread := threading.get_ident()) not in self._busy:
                self._busy.add(thread)
                try:
                    self._notice(event, arguments)
                finally:
                    self._busy.remove(thread)

        sys.addaudithook(hook)

    def _notice(self, event: str, arguments: tuple[Any, ...]) -> None:
        sandbox = self._sandbox
        if event == "open" and not arguments[2] & WRITING:
            self._read(arguments[0])
            return
        for position, start in PATHS[event]:
            path = _absolute(arguments[position], -1 if start is None else arguments[start])
            if path is None or (event == "os.mkdir" and path.exists()):
                continue
            name, inside = self._name(path)
            if (
                name is None
                or "__pycache__" in name.parts
                or any(sandbox.home / up == self._scratch for up in name.parents)
            ):
                continue
            with self._lock:
                if sandbox.in_place and event not in LOOKING:
                    self._keep(event, sandbox.root / name)
                elif inside and not sandbox.in_place:
                    self._divert(event, sandbox.root / name)
                if event in OF_CONTENT:
                    self._log("wrote" if inside else "wrote outside", name)

    def _name(self, path: Path) -> tuple[Path | None, bool]:
        """Its place in the repository, and False if it names the working tree outright, where nothing diverts it."""
        sandbox = self._sandbox
        for each in path, Path(os.path.realpath(path)):
            if each.is_relative_to(sandbox.root):
                return each.relative_to(sandbox.root), True
            if each.is_relative_to(sandbox.home) and not each.is_relative_to(sandbox.store):
                return each.relative_to(sandbox.home), self._mounted or sandbox.in_place
        return None, False

    def _read(self, given: Any) -> None:
        if self._noted and (path := _absolute(given, -1)) and path.name in self._noted:
            name, inside = self._name(path)
            if name and str(name) in self._sandbox.noted and ("wrote", str(name)) not in self._logged:
                self._log("read" if inside else "read outside", name)

    def _keep(self, event: str, path: Path) -> None:
        """The write is real, and the other launches must still see the file as it was."""
        with contextlib.suppress(OSError):  # a link that could not be replaced is dropped afterwards
            copies.detach(self._sandbox, path)
            for child in path.iterdir() if event == "os.rename" and not path.is_symlink() else ():
                self._keep(event, child)

    def _divert(self, event: str, path: Path) -> None:
        if event != "os.scandir":
            copies.detach(self._sandbox, path, content=event not in UNLINKING)
        elif path.is_dir() and path.resolve().is_relative_to(self._sandbox.root):
            # `os.walk` and `rglob` do not follow links, so the folders in one of our own must be folders too.
            for child in path.iterdir():
                copies.detach(self._sandbox, child, content=False)

    def _log(self, event: Event, name: Path) -> None:
        if (event, str(name)) not in self._logged:
            self._logged.add((event, str(name)))
            self._sandbox.log(event, str(name))


def _absolute(path: Any, start: int | None) -> Path | None:
    """None for a descriptor, and for anything that the call itself will refuse."""
    try:
        folder = Path.cwd() if start is None or start < 0 else Path(f"/proc/self/fd/{start}").readlink()
        return Path(os.path.normpath(folder / os.fsdecode("." if path is None else path)))
    except (OSError, TypeError, ValueError):
        return None
