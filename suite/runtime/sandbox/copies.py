"""Cloning a version's files into a sandbox. Small files are copied, and large ones are read in place."""

from __future__ import annotations

import contextlib
import os
import shutil
import stat
from collections.abc import Collection
from pathlib import Path

from suite.runtime.sandbox.files import Files, Use, make_way, stand_in, stands_for
from suite.runtime.sandbox.sandbox import Sandbox
from suite.runtime.sandbox.survey import Survey

LARGEST_COPY, MOST_UNTRACKED_BYTES = 2**20, 32 * 2**20


def snapshot(sandbox: Sandbox, found: Survey, tracked: Collection[str]) -> None:
    """Of the working tree."""
    left = MOST_UNTRACKED_BYTES
    make_way(sandbox)
    sandbox.root.mkdir()
    for name, entry in found.items():
        source, target = sandbox.home / name, sandbox.root / name
        left -= entry.size if name not in tracked and entry.size <= LARGEST_COPY else 0
        small = entry.size <= LARGEST_COPY and (name in tracked or left >= 0)
        if entry.kind == "folder":
            target.mkdir()
        elif entry.kind == "link":
            target.symlink_to(os.path.relpath(os.path.realpath(source), source.parent))
        elif not (entry.kind == "file" and small and _copied(source, target)):
            real = Path(os.path.realpath(source))
            stand_in(target, sandbox.origin / name if real.is_relative_to(sandbox.home) else real)


def clone(name: Path, source: Path, sandbox: Sandbox, before: Sandbox) -> None:
    """One entry of `source`, which is the snapshot `before` or a checkout, with all that it holds."""
    path, target = source / name, sandbox.root / name
    if path.is_symlink():
        link = path.readlink()
        if stands_for(path):
            stand_in(target, path)
        elif source != before.root and _is_shared(link, sandbox.home / name, sandbox.home):
            clone(name, before.root, sandbox, before)
        else:
            target.symlink_to(link)
    elif path.is_dir():
        target.mkdir(parents=True)
        for child in path.iterdir():
            clone(name / child.name, source, sandbox, before)
    elif path.exists() and not (path.is_file() and path.stat().st_size <= LARGEST_COPY and _copied(path, target)):
        stand_in(target, path)


def surround(sandbox: Sandbox, before: Sandbox, name: Path = Path()) -> None:
    """With what `before` has kept of the files outside the repository."""
    source, target = before.tree / name, sandbox.tree / name
    if source.is_symlink() or not source.is_dir():
        stand_in(target, source)
    elif source != before.root:
        target.mkdir(parents=True)
        shutil.copymode(source, target)
        for child in source.iterdir():
            surround(sandbox, before, name / child.name)


def _is_shared(link: Path, original: Path, home: Path) -> bool:
    """Whether a checkout's link is to an ignored file, or leads out of the repository just as today's does."""
    if link == original:
        return True
    same = original.is_symlink() and original.readlink() == link
    return same and not Path(os.path.realpath(original)).is_relative_to(home)


def _copied(source: Path, target: Path) -> bool:
    with contextlib.suppress(PermissionError, FileNotFoundError):
        return bool(shutil.copy2(source, target))
    return False


def hide(sandbox: Sandbox, name: str) -> None:
    """Remove a file, or a folder that is empty."""
    with contextlib.suppress(OSError):
        path = Path(Files(sandbox).claim(str(sandbox.home / name), Use.REMOVE, follow=False))
        path.rmdir() if path.is_dir() else path.unlink()


def with_neighbours(sandbox: Sandbox) -> Sandbox:
    """So that a path such as `../data` leads other programs where it does from the working tree."""
    with contextlib.suppress(OSError):
        for neighbour in sandbox.home.parent.iterdir() if sandbox.root.parent.stat().st_mode & stat.S_ISVTX else ():
            if not os.path.lexists(sandbox.root.parent / neighbour.name):
                stand_in(sandbox.root.parent / neighbour.name, neighbour)
    return sandbox
