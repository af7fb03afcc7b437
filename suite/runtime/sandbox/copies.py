"""Making a sandbox, and replacing one of its links by a copy before something is written there."""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import os
import shutil
from collections.abc import Collection, Iterator
from pathlib import Path

from suite.runtime.sandbox.sandbox import Sandbox
from suite.runtime.sandbox.survey import Survey

LARGEST_COPY, MOST_UNTRACKED_BYTES = 2**20, 32 * 2**20
ALWAYS_COPIED = ".pdiparams"
"""Paddle writes an exported model's weights from C++, unseen by the hook that replaces links."""
AT_FDCWD, RENAME_EXCHANGE = -100, 2


def snapshot(sandbox: Sandbox, found: Survey, tracked: Collection[str]) -> None:
    """Of the working tree."""
    left = MOST_UNTRACKED_BYTES
    sandbox.root.mkdir(parents=True)
    for name, entry in found.items():
        source, target = sandbox.home / name, sandbox.root / name
        left -= entry.size if name not in tracked and entry.size <= LARGEST_COPY else 0
        small = entry.size <= LARGEST_COPY and (name in tracked or left >= 0)
        if entry.kind == "folder":
            target.mkdir()
        elif entry.kind == "link":
            target.symlink_to(os.path.relpath(os.path.realpath(source), source.parent))
        elif entry.kind == "file" and (small or name.endswith(ALWAYS_COPIED)):
            _copy(source, target, sandbox.origin / name)
        else:
            target.symlink_to(sandbox.origin / name)


def clone(name: Path, source: Path, sandbox: Sandbox, before: Sandbox) -> None:
    """One entry of `source`, which is the snapshot `before` or a checkout, with all that it holds."""
    path, target = source / name, sandbox.root / name
    if path.is_symlink():
        link = path.readlink()
        if link.is_relative_to(sandbox.store):
            target.symlink_to(path)
        elif source != before.root and _is_shared(link, sandbox.home / name, sandbox.home):
            clone(name, before.root, sandbox, before)
        else:
            target.symlink_to(link)
    elif path.is_dir():
        target.mkdir(parents=True)
        for child in path.iterdir():
            clone(name / child.name, source, sandbox, before)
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


def is_ours(sandbox: Sandbox, path: Path) -> bool:
    try:
        return path.readlink().is_relative_to(sandbox.store)
    except OSError:
        return False


def detach(sandbox: Sandbox, path: Path, content: bool = True) -> None:
    """Make `path`, and the folders above it, the sandbox's own. Without `content`, a link to a file is left."""
    here = sandbox.root
    for part in path.relative_to(sandbox.root).parts:
        here /= part
        if here.is_symlink() and not is_ours(sandbox, here):  # the user's own, to another place in the sandbox
            leads = Path(os.path.normpath(here.parent / here.readlink()))
            if leads.is_relative_to(sandbox.root) and here.exists():
                detach(sandbox, leads, content)
                here = here.resolve() if leads.is_dir() else here
        elif is_ours(sandbox, here) and (here.is_dir() or (content and here.is_file())):
            with alone(sandbox):
                if is_ours(sandbox, here):  # another rank may have come first
                    _replace(sandbox, here)


def _replace(sandbox: Sandbox, link: Path) -> None:
    """In one move, since other ranks may be reading."""
    source, new = link.readlink(), sandbox.folder / "new"
    if source.is_file():
        Path(shutil.copy2(source, sandbox.folder / "copy")).replace(link)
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
def alone(sandbox: Sandbox) -> Iterator[None]:
    with (sandbox.folder / "lock").open("a") as lock:
        fcntl.lockf(lock, fcntl.LOCK_EX)
        yield


def hide(sandbox: Sandbox, name: str) -> None:
    """Remove a file, or a folder that is empty."""
    path = sandbox.root / name
    with contextlib.suppress(OSError):
        detach(sandbox, path, content=False)
        if path.parent.resolve().is_relative_to(sandbox.root):
            path.rmdir() if path.is_dir() else path.unlink()


def with_neighbours(sandbox: Sandbox) -> Sandbox:
    """So that a path such as `../data` leads where it does from the working tree."""
    with contextlib.suppress(OSError):
        for neighbour in sandbox.home.parent.iterdir():
            if neighbour != sandbox.home:
                (sandbox.root.parent / neighbour.name).symlink_to(neighbour)
    return sandbox
