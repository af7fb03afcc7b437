"""Making a view, and replacing one of its links by a copy before something is written there."""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import os
import shutil
from collections.abc import Collection, Iterator
from pathlib import Path

from suite.views.survey import Survey
from suite.views.view import View

LARGEST_COPY, MOST_UNTRACKED_BYTES = 2**20, 32 * 2**20
ALWAYS_COPIED = ".pdiparams"
"""Paddle writes an exported model's weights from C++, unseen by the hook that replaces links."""
AT_FDCWD, RENAME_EXCHANGE = -100, 2


def snapshot(view: View, found: Survey, tracked: Collection[str]) -> None:
    """Of the working tree."""
    left = MOST_UNTRACKED_BYTES
    view.root.mkdir(parents=True)
    for name, entry in found.items():
        source, target = view.home / name, view.root / name
        left -= entry.size if name not in tracked and entry.size <= LARGEST_COPY else 0
        small = entry.size <= LARGEST_COPY and (name in tracked or left >= 0)
        if entry.kind == "folder":
            target.mkdir()
        elif entry.kind == "link":
            target.symlink_to(os.path.relpath(os.path.realpath(source), source.parent))
        elif entry.kind == "file" and (small or name.endswith(ALWAYS_COPIED)):
            _copy(source, target, view.origin / name)
        else:
            target.symlink_to(view.origin / name)


def clone(name: Path, source: Path, view: View, before: View) -> None:
    """One entry of `source`, which is the snapshot `before` or a checkout, with all that it holds."""
    path, target = source / name, view.root / name
    if path.is_symlink():
        link = path.readlink()
        if link.is_relative_to(view.store):
            target.symlink_to(path)
        elif source != before.root and _is_shared(link, view.home / name, view.home):
            clone(name, before.root, view, before)
        else:
            target.symlink_to(link)
    elif path.is_dir():
        target.mkdir(parents=True)
        for child in path.iterdir():
            clone(name / child.name, source, view, before)
    elif path.is_file() and (path.stat().st_size <= LARGEST_COPY or path.suffix == ALWAYS_COPIED):
        _copy(path, target, path)
    elif path.exists():
        target.symlink_to(path)


def _is_shared(link: Path, original: Path, home: Path) -> bool:
    """Whether a checkout's link is to an ignored file, or leads out of the repository just as today's does."""
    if link == original:
        return True
    same = original.is_symlink() and original.readlink() == link
    return same and not Path(os.path.realpath(original)).is_relative_to(home)


def _copy(source: Path, target: Path, otherwise: Path) -> None:
    try:
        shutil.copy2(source, target)
    except (PermissionError, FileNotFoundError):
        target.symlink_to(otherwise)


def is_ours(view: View, path: Path) -> bool:
    try:
        return path.readlink().is_relative_to(view.store)
    except OSError:
        return False


def detach(view: View, path: Path, content: bool = True) -> None:
    """Make `path`, and the folders above it, the view's own. Without `content`, a link to a file is left as it is."""
    here = view.root
    for part in path.relative_to(view.root).parts:
        here /= part
        if here.is_symlink() and not is_ours(view, here):  # the user's own, to another place in the view
            leads = Path(os.path.normpath(here.parent / here.readlink()))
            if leads.is_relative_to(view.root) and here.exists():
                detach(view, leads, content)
                here = here.resolve() if leads.is_dir() else here
        elif is_ours(view, here) and (here.is_dir() or (content and here.is_file())):
            with alone(view):
                if is_ours(view, here):  # another rank may have come first
                    _replace(view, here)


def _replace(view: View, link: Path) -> None:
    """In one move, since other ranks may be reading."""
    source, new = link.readlink(), view.folder / "new"
    if source.is_file():
        Path(shutil.copy2(source, view.folder / "copy")).replace(link)
        return
    shutil.rmtree(new, ignore_errors=True)
    new.mkdir()
    for child in source.iterdir():
        (new / child.name).symlink_to(child)
    if ctypes.CDLL(None).renameat2(AT_FDCWD, bytes(new), AT_FDCWD, bytes(link), RENAME_EXCHANGE):
        link.unlink()  # a file system that cannot exchange, such as NFS
        new.rename(link)
    new.unlink(missing_ok=True)


@contextlib.contextmanager
def alone(view: View) -> Iterator[None]:
    with (view.folder / "lock").open("a") as lock:
        fcntl.lockf(lock, fcntl.LOCK_EX)
        yield


def hide(view: View, name: str) -> None:
    """Remove a file, or a folder that is empty."""
    path = view.root / name
    with contextlib.suppress(OSError):
        detach(view, path, content=False)
        if path.parent.resolve().is_relative_to(view.root):
            path.rmdir() if path.is_dir() else path.unlink()


def with_neighbours(view: View) -> View:
    """So that a path such as `../data` leads where it does from the working tree."""
    with contextlib.suppress(OSError):
        for neighbour in view.home.parent.iterdir():
            if neighbour != view.home:
                (view.root.parent / neighbour.name).symlink_to(neighbour)
    return view
