"""Leading each of Python's calls that takes a path through the worker's files."""

from __future__ import annotations

import contextlib
import functools
import io
import os
import stat
import sys
from collections.abc import Callable, Iterator
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from suite.patches import Builtin, Function, look_alike
from suite.runtime.sandbox.files import Files, Use
from suite.runtime.sandbox.sandbox import raw


class PathArgument(NamedTuple):
    use: Use
    follow: bool = True
    position: int = 0
    keyword: str = "path"
    start: str = "dir_fd"
    """The keyword that gives the folder from which a relative path starts."""


_SOURCE, _TARGET = (0, "src", "src_dir_fd"), (1, "dst", "dst_dir_fd")
PATHS: dict[str, list[PathArgument]] = {
    "stat access statvfs pathconf getxattr listxattr listdir": [PathArgument(Use.READ)],
    "lstat readlink": [PathArgument(Use.READ, False)],
    "chdir": [PathArgument(Use.ENTER)],
    "chmod chown utime truncate setxattr removexattr": [PathArgument(Use.CHANGE)],
    "lchown": [PathArgument(Use.CHANGE, False)],
    "mkdir mkfifo mknod": [PathArgument(Use.ADD, False)],
    "remove unlink rmdir": [PathArgument(Use.REMOVE, False)],
    "rename replace": [PathArgument(Use.REMOVE, False, *_SOURCE), PathArgument(Use.REMOVE, False, *_TARGET)],
    "link": [PathArgument(Use.CHANGE, True, *_SOURCE), PathArgument(Use.ADD, False, *_TARGET)],
    "symlink": [PathArgument(Use.ADD, False, 1, "dst")],
}
WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
HOLDING = "pathlib", "glob", "tempfile"
"""Their classes hold some of these functions, as attributes or as defaults."""


def opening(flags: int) -> tuple[Use, bool]:
    """What `os.open` does with its path, and whether it follows a link."""
    if flags & os.O_CREAT and flags & os.O_EXCL:
        return Use.ADD, False
    use = Use.OVERWRITE if flags & os.O_TRUNC else Use.CHANGE if flags & WRITING else Use.READ
    return use, not flags & os.O_NOFOLLOW


class Diversion:
    def __init__(self, files: Files) -> None:
        self.files = files
        self._opened: dict[int, tuple[str, os.stat_result]] = {}

    def install(self) -> None:
        new: dict[Any, Function] = {
            getattr(os, name): functools.partial(self.call, getattr(os, name), paths)
            for names, paths in PATHS.items()
            for name in names.split()
        }
        new |= {os.fchmod: new[os.chmod], os.fchown: new[os.chown], os.fchdir: new[os.chdir]}
        new |= {os.open: self._open, open: self._file, io.open_code: lambda path: self._file(path, "rb")}
        if not self.files.sandbox.in_place:
            new[os.scandir] = lambda path=None: _Listing(self, path)
        replacements: dict[int, Any] = {id(old): Builtin(old, function) for old, function in new.items()}
        for abilities in os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks, os.supports_effective_ids:
            abilities |= {replacements[id(old)] for old in abilities if old in new}
        _rebind(replacements | {id(io.FileIO): look_alike(io, "FileIO", self._raw_file)})

    def call(self, function: Function, paths: list[PathArgument], /, *given: Any, **options: Any) -> Any:
        arguments = list(given) or ([] if options or function is not raw.listdir else ["."])
        slots = [(arguments, p.position, p) if p.position < len(arguments) else (options, p.keyword, p) for p in paths]
        found: list[tuple[Any, Any, PathArgument, str]] = []
        holder: Any
        for holder, key, path in slots:
            if (holder is arguments or key in options) and (
                name := self.absolute(holder[key], options.get(path.start))
            ):
                found.append((holder, key, path, name))
        may_last = len(found) < 2 or all(self.files.may_last(name) for *_, name in found)
        as_given = {}
        for holder, key, path, name in found:
            if isinstance(old := holder[key], int) and path.use is Use.READ and function is not raw.listdir:
                continue
            follow = options.get("follow_symlinks", path.follow) or (path.use is Use.READ and name.endswith("/"))
            led = self.files.lead(name, path.use, follow, may_last)
            if not self.files.sandbox.in_place:
                old = old if isinstance(old, int) else os.fspath(old or ".")
                holder[key] = os.fsencode(led) if isinstance(old, bytes) else led
                as_given[holder[key]] = old
        try:
            return function(*arguments, **options)
        except OSError as error:
            for attribute in "filename", "filename2":
                if (name := getattr(error, attribute)) in as_given:
                    setattr(error, attribute, as_given[name])
            raise
        finally:
            if paths[0].use is Use.REMOVE:
                self.files.note_move()

    def absolute(self, path: Any, start: int | None = None) -> str | None:
        """None for what is no path, or one that the call itself will refuse."""
        if isinstance(path, int):
            return self._path_of(path)
        if not isinstance(path, str | bytes | os.PathLike) or not (name := os.fsdecode(path)):
            return None
        folder = "" if name.startswith("/") else raw.getcwd() if start is None else self._path_of(start)
        return None if folder is None else f"{folder}/{name}" if folder else name

    def _path_of(self, descriptor: int) -> str | None:
        """The kernel knows a file by where it really is, which differs once the worker has renamed it."""
        with contextlib.suppress(OSError):
            status, (name, then) = raw.fstat(descriptor), self._opened.get(descriptor, ("", None))
            if then and os.path.samestat(status, then):
                return name
            if status.st_nlink and (stat.S_ISDIR(status.st_mode) or stat.S_ISREG(status.st_mode)):
                return raw.readlink(f"/proc/self/fd/{descriptor}")
        return None

    def _open(self, path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None) -> int:
        name, writing = self.absolute(path, dir_fd), flags & WRITING
        if name and not writing:
            self.files.note_reading(name)
        descriptor = self.call(raw.open, [PathArgument(*opening(flags))], path, flags, mode, dir_fd=dir_fd)
        if name and not writing:
            self._opened[descriptor] = name, raw.fstat(descriptor)
        return descriptor

    def _opener(self, path: Any, flags: int) -> int:
        return self._open(path, flags, 0o666)

    def _file(self, file: Any, *arguments: Any, **options: Any) -> Any:
        if not isinstance(file, int) and len(arguments) < 7:
            options["opener"] = options.get("opener") or self._opener
        return raw.file(file, *arguments, **options)

    def _raw_file(
        self, construct: Function, made: Any, /, file: Any, mode: str = "r", closefd: bool = True, opener: Any = None
    ) -> None:
        construct(made, file, mode, closefd, opener or self._opener)


class _Listing:
    """What `os.scandir` returns, with each stand-in shown as what it stands for."""

    def __init__(self, diversion: Diversion, path: Any) -> None:
        path = "." if path is None else path
        self._entries = diversion.call(raw.scandir, [PathArgument(Use.READ)], _named(diversion, path))
        self._folder, self._shown = diversion.absolute(path), "" if isinstance(path, int) else os.fspath(path)

    def __iter__(self) -> Iterator[_DirEntry]:
        return self

    def __next__(self) -> _DirEntry:
        entry = next(self._entries)
        return _DirEntry(entry, os.path.join(self._shown, entry.name), f"{self._folder}/{os.fsdecode(entry.name)}")  # noqa: PTH118

    def __enter__(self) -> _Listing:
        return self

    def close(self, *exception: object) -> None:
        self._entries.close()

    __exit__ = close


def _named(diversion: Diversion, path: Any) -> Any:
    return (diversion.absolute(path) or path) if isinstance(path, int) else path


class _DirEntry:
    def __init__(self, entry: os.DirEntry[Any], path: Any, absolute: str) -> None:
        self.name, self.path, self._entry, self._absolute = entry.name, path, entry, absolute

    def __fspath__(self) -> Any:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self._absolute, follow_symlinks=follow_symlinks)  # noqa: PTH116

    def inode(self) -> int:
        return self.stat(follow_symlinks=False).st_ino

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return self._is(stat.S_ISDIR, follow_symlinks) if self._entry.is_symlink() else self._entry.is_dir()

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return self._is(stat.S_ISREG, follow_symlinks) if self._entry.is_symlink() else self._entry.is_file()

    def is_symlink(self) -> bool:
        return self._entry.is_symlink() and self._is(stat.S_ISLNK, False)

    def is_junction(self) -> bool:
        return False

    def _is(self, kind: Callable[[int], bool], follow: bool) -> bool:
        try:
            return kind(self.stat(follow_symlinks=follow).st_mode)
        except FileNotFoundError:
            return False


def _rebind(replacements: dict[int, Any]) -> None:
    """Wherever the modules that are already imported hold the originals, by their ids."""

    def within(names: dict[str, Any]) -> dict[str, Any]:
        if replacements.keys().isdisjoint(map(id, names.values())):
            return {}
        return {name: replacements[id(value)] for name, value in names.items() if id(value) in replacements}

    for name, module in list(sys.modules.items()):
        if not isinstance(module, ModuleType):
            continue
        names = object.__getattribute__(module, "__dict__")  # a lazy module would run at `vars`
        names.update(within(names))
        for owner in [each for each in names.values() if isinstance(each, type)] if name.startswith(HOLDING) else ():
            for attribute, value in list(vars(owner).items()):
                if new := replacements.get(id(value.__func__ if isinstance(value, staticmethod) else value)):
                    setattr(owner, attribute, new)
                elif isinstance(value, FunctionType) and value.__defaults__:
                    value.__defaults__ = tuple(replacements.get(id(each), each) for each in value.__defaults__)
        if name == "numpy.lib._datasource":  # behind `loadtxt` and `savetxt`
            openers = names["_file_openers"]._file_openers
            openers.update(within(openers))
