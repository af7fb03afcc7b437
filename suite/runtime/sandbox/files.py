"""The files as a worker sees them.

The sandbox's tree mirrors `/`. A folder there is either the sandbox's own, and complete, or a *way*, which only leads
to such folders. An own folder holds a *stand-in*, a link to the real thing, for each entry that is still unchanged.
So removing or renaming an entry touches only its stand-in, and writing to it first replaces that by a copy.
"""

from __future__ import annotations

import contextlib
import ctypes
import enum
import errno
import os
import shutil
import stat
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from suite.runtime.sandbox.sandbox import Event, Sandbox, raw

STAND_IN = "/."
"""Starts the target of each, before an absolute path."""
WAY = stat.S_ISVTX | 0o700
"""The sticky bit tells it from an own folder."""
SUITE = Path(__file__).resolve().parents[2]
MOST_LINKS = 40
AT_FDCWD, RENAME_EXCHANGE = -100, 2


class Zone(enum.Enum):
    OWN = enum.auto()
    WAY = enum.auto()
    REAL = enum.auto()
    UNTOUCHED = enum.auto()


class Use(enum.Enum):
    READ = enum.auto()
    ENTER = enum.auto()
    """A folder in which other programs may write."""
    CHANGE = enum.auto()
    OVERWRITE = enum.auto()
    ADD = enum.auto()
    """An entry, which fails if there is one."""
    REMOVE = enum.auto()
    """An entry, or put another in its place."""


class Place(NamedTuple):
    name: str
    """The absolute path by which the worker knows it, without links. That of `/` is empty."""
    actual: str
    kind: Zone
    mode: int = stat.S_IFDIR
    """Zero if nothing is there."""


class Files:
    def __init__(self, sandbox: Sandbox, scratch: str = "", caches: Sequence[str] = ()) -> None:
        """What is in `scratch` is the sandbox's own where it lies. New files in `caches` are real."""
        self.sandbox, self.scratch, self.caches = sandbox, scratch, caches
        self._tree, self._within_caches = str(sandbox.tree), tuple(f"{cache}/" for cache in caches)
        self._untouched = "/proc", "/sys", str(SUITE), str(sandbox.aside)
        self._noted = {f"{sandbox.home}/{name}" for name in sandbox.noted}
        self._moves, self._moves_seen = f"{sandbox.folder}/moves", 0
        self._folders: dict[str, Place] = {}
        self._logged: set[tuple[Event, str]] = set()

    def find(self, path: str, follow: bool = True) -> Place:
        """Reading is so frequent that the ways to folders are remembered, until any process moves something."""
        folder, _, name = path.rpartition("/")
        if name not in ("", ".", ".."):
            if (moves := _size(self._moves)) != self._moves_seen:
                self._moves_seen, self._folders = moves, {}
            folders = self._folders
            above = folders.get(folder) or self._walk(folder, True)[-1]
            if stat.S_ISDIR(above.mode):
                folders[folder] = above
            if not (stat.S_ISLNK((place := self._step(above, name)).mode) and follow):
                return place
        return self._walk(path, follow)[-1]

    def note_move(self) -> None:
        with contextlib.suppress(OSError), raw.file(self._moves, "ab") as moves:
            moves.write(b".")

    def lead(self, path: str, use: Use, follow: bool = True, may_last: bool = True) -> str:
        """The path to give the kernel in the place of an absolute one."""
        if use is Use.READ:
            return path if self.sandbox.in_place else self.find(path, follow).actual or "/"
        trail = self._walk(path, follow)
        place = trail[-1]
        special = place.mode and stat.S_IFMT(place.mode) not in (stat.S_IFDIR, stat.S_IFREG) and use is not Use.REMOVE
        if place.kind is Zone.UNTOUCHED or (use is Use.ADD and place.mode) or (special and follow):
            return path if self.sandbox.in_place else place.actual or "/"
        if may_last and self._is_download(trail):
            self._log("downloaded", place.name)
            return place.name
        if use is not Use.ENTER and not _within(place.name, self.scratch):
            self._log("wrote", place.name)
        if not self.sandbox.in_place:
            return self.claim(path, use, follow)
        if use is not Use.ENTER and not _within(place.name, self.scratch):
            with contextlib.suppress(OSError):  # a stand-in that could not be replaced is dropped afterwards
                self._keep(place.name, use)
        return path

    def may_last(self, path: str) -> bool:
        trail = self._walk(path, follow=False)
        return self._is_download(trail) or (trail[-1].kind is Zone.OWN and _within(trail[-1].name, self.scratch))

    def note_reading(self, path: str) -> None:
        if self._noted and (name := self.find(path).name) in self._noted and ("wrote", name) not in self._logged:
            self._log("read", name)

    def claim(self, path: str, use: Use, follow: bool = True) -> str:
        """Make a path the sandbox's own, as far as `use` needs, and return where it is."""
        if not self._lacking(trail := self._walk(path, follow), use):
            return _entry(trail)
        with self.sandbox.alone():
            while lacking := self._lacking(trail := self._walk(path, follow), use):
                if any(place.kind is Zone.OWN for place in lacking[:-1]):
                    last = max(number for number, place in enumerate(lacking) if place.kind is Zone.OWN)
                    self._replace(
                        _entry(lacking[: last + 2]),
                        lacking[last + 1],
                        content=use is not Use.OVERWRITE or lacking != trail,
                    )
                else:
                    self._adopt(lacking)
                self.note_move()
        return _entry(trail)

    def _walk(self, path: str, follow: bool) -> list[Place]:
        """The folders on the way, and the thing itself."""
        owned = not _mode(self._tree) & stat.S_ISVTX
        trail = [Place("", self._tree, Zone.OWN) if owned else Place("", "", Zone.WAY)]
        ahead, links = self._parts(path), 0
        while ahead:
            if (part := ahead.pop()) == "..":
                trail = trail[:-1] or trail
            elif stat.S_ISLNK((place := self._step(trail[-1], part)).mode) and (ahead or follow):
                if (links := links + 1) > MOST_LINKS:
                    raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), path)
                target = raw.readlink(place.actual)
                trail, ahead = trail[:1] if target.startswith("/") else trail, ahead + self._parts(target)
            else:
                trail.append(place)
        return trail

    def _parts(self, path: str) -> list[str]:
        """Last first. The working directory is in the tree, so a path into it means what it mirrors."""
        path = path[len(self._tree) :] if _within(path, self._tree) else path
        return [part for part in reversed(path.split("/")) if part not in ("", ".")]

    def _step(self, folder: Place, part: str) -> Place:
        name, actual, kind = f"{folder.name}/{part}", f"{folder.actual}/{part}", folder.kind
        if kind is Zone.UNTOUCHED or name in self._untouched:
            return Place(name, name, Zone.UNTOUCHED, 0)
        if name == self.scratch:
            return Place(name, name, Zone.OWN)
        if kind is Zone.WAY:
            if stat.S_ISDIR(mode := _mode(self._tree + name)):
                return Place(name, actual, kind) if mode & stat.S_ISVTX else Place(name, self._tree + name, Zone.OWN)
            kind = Zone.REAL
        while stat.S_ISLNK(mode := _mode(actual)) and (target := stands_for(actual)):
            actual, kind = target, Zone.REAL
        return Place(name, actual, kind, mode)

    def _lacking(self, trail: list[Place], use: Use) -> list[Place]:
        """The trail to the next thing that must become the sandbox's own."""
        place, above = trail[-1], trail[:-1]
        if not stat.S_ISDIR(place.mode) or use is Use.REMOVE:
            while above and not stat.S_ISDIR(above[-1].mode):
                above.pop()
            if above and above[-1].kind is not Zone.OWN:
                return above
            if len(above) < len(trail) - 1:  # its folder is missing, so the call fails, or makes it
                return [] if trail[len(above)].kind is Zone.OWN else trail[: len(above) + 1]
        needed = stat.S_ISDIR(place.mode) or use is not Use.REMOVE
        return trail if needed and place.kind is not Zone.OWN else []

    def _adopt(self, trail: list[Place]) -> None:
        """A real folder with no own one above it."""
        for place in trail[1:]:
            if stat.S_ISLNK(_mode(mirror := self._tree + place.name)):  # a neighbour of the repository
                self._replace(mirror, place)
                return
            with contextlib.suppress(FileExistsError):
                raw.mkdir(mirror, WAY)
        _fill(self._tree + trail[-1].name, trail[-1].name)

    def _replace(self, stand_in: str, place: Place, content: bool = True) -> None:
        """In one move, since other ranks may be reading."""
        new = f"{self.sandbox.folder}/new-{os.urandom(8).hex()}"
        if stat.S_ISDIR(place.mode):
            raw.mkdir(new)
            _fill(new, place.actual)
            if ctypes.CDLL(None).renameat2(
                AT_FDCWD, os.fsencode(new), AT_FDCWD, os.fsencode(stand_in), RENAME_EXCHANGE
            ):
                raw.unlink(stand_in)  # a file system that cannot exchange, such as NFS
                raw.rename(new, stand_in)
            return
        if stat.S_ISREG(place.mode):
            _copy(place.actual, new, content)
        elif stat.S_ISLNK(place.mode):
            raw.symlink(raw.readlink(place.actual), new)
        else:
            raw.unlink(stand_in)
            return
        raw.rename(new, stand_in)

    def _keep(self, name: str, use: Use) -> None:
        """The write is real, and the other launches must still see things as they were."""
        self.claim(name, Use.REMOVE, follow=False)
        actual = self.claim(name, Use.CHANGE, follow=False)
        if use is Use.REMOVE and stat.S_ISDIR(_mode(actual)):
            for child in raw.listdir(actual):
                self._keep(f"{name}/{child}", use)

    def _is_download(self, trail: list[Place]) -> bool:
        """Whether it lies in a cache, and is new or this launch's."""
        place = trail[-1]
        if not place.name.startswith(self._within_caches) or (place.kind, place.actual) != (Zone.REAL, place.name):
            return False
        if trail[-2].kind is Zone.OWN:
            return False
        if not place.mode or ("downloaded", place.name) in self._logged:
            return True
        return not {each.name for each in trail}.isdisjoint(self.sandbox.logged("downloaded"))

    def _log(self, event: Event, name: str) -> None:
        if (event, name) not in self._logged:
            self._logged.add((event, name))
            self.sandbox.log(event, name)


def stand_in(path: Path | str, real: Path | str) -> None:
    raw.symlink(f"{STAND_IN}{real}", path)


def stands_for(path: Path | str) -> str | None:
    try:
        target = raw.readlink(path)
    except OSError:
        return None
    return target[len(STAND_IN) :] if target.startswith(f"{STAND_IN}/") else None


def make_way(sandbox: Sandbox) -> None:
    """To the repository's folder, which is left to be made."""
    sandbox.folder.mkdir(exist_ok=True)
    for folder in reversed(sandbox.root.parents):
        if folder.is_relative_to(sandbox.tree):
            folder.mkdir(WAY, exist_ok=True)


def _entry(trail: list[Place]) -> str:
    """Of the last place, under the last own folder."""
    last = max(number for number, place in enumerate(trail) if place.kind is Zone.OWN)
    return trail[last].actual + trail[-1].name[len(trail[last].name) :]


def _fill(folder: str, real: str) -> None:
    for child in raw.listdir(real or "/"):
        try:
            stand_in(f"{folder}/{child}", f"{real}/{child}")
        except FileExistsError:
            if _mode(f"{folder}/{child}") & stat.S_ISVTX:
                _fill(f"{folder}/{child}", f"{real}/{child}")
    raw.chmod(folder, raw.stat(real or "/").st_mode & 0o777 | 0o700)


def _copy(source: str, target: str, content: bool) -> None:
    status = raw.stat(source)
    try:
        with raw.file(target, "wb") as copy, raw.file(source if content else os.devnull, "rb") as original:
            shutil.copyfileobj(original, copy, 2**20)
    except OSError:
        raw.unlink(target)  # the disk may be full
        raise
    raw.chmod(target, stat.S_IMODE(status.st_mode))
    raw.utime(target, ns=(status.st_atime_ns, status.st_mtime_ns))


def _mode(path: str) -> int:
    try:
        return raw.lstat(path).st_mode
    except (FileNotFoundError, NotADirectoryError):
        return 0


def _size(path: str) -> int:
    return raw.stat(path).st_size if raw.access(path, os.F_OK) else 0


def _within(path: str, folder: str) -> bool:
    return bool(folder) and f"{path}/".startswith(f"{folder}/")
