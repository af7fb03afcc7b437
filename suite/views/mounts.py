"""Where the system allows a mount namespace, a view is mounted in the working tree's place.

Paths that name the working tree outright then lead into the view, and an overlay takes what is written through a link.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import socket
import sys
from pathlib import Path

from suite.views import copies
from suite.views.view import View

NEW_MOUNTS, NEW_USERS = 0x20000, 0x10000000
BIND, RECURSIVE, PRIVATE = 0x1000, 0x4000, 0x40000
SUITE = Path(__file__).resolve().parents[1]
HOLDER = "holder-"


def enter(view: View) -> bool:
    """A node's first rank makes the namespace, and the others join it. The process must have only one thread."""
    if view.store.is_relative_to(view.home):
        return False
    holder = view.folder / f"{HOLDER}{socket.gethostname()}"
    with copies.alone(view):
        if holder.exists():
            return bool(pid := holder.read_text()) and _join(int(pid))
        holder.touch()
        with contextlib.suppress(OSError):
            if _possible(view):
                _keep_interpreter(view)
                _make(view)
                holder.write_text(str(os.getpid()))
                return True
    return False


def _keep_interpreter(view: View) -> None:
    """An environment that lies in the working tree, and that git does not ignore, is in no other version's view."""
    for place in map(Path, [sys.base_prefix, sys.prefix, *sys.path]):
        if place.is_relative_to(view.home) and place.exists():
            name = place.relative_to(view.home)
            if not os.path.lexists(view.root / name):
                (view.root / name).parent.mkdir(parents=True, exist_ok=True)
                (view.root / name).symlink_to(view.origin / name)


def _possible(view: View) -> bool:
    """Tried in a child: Ubuntu 24.04 grants the namespace, refuses the mounts, and leaves no way back."""
    if pid := os.fork():
        return os.waitpid(pid, 0)[1] == 0
    try:
        _make(view)
        os._exit(0)
    finally:
        os._exit(1)


def _make(view: View) -> None:
    user, group = os.geteuid(), os.getegid()
    try:
        _call("unshare", NEW_MOUNTS)
    except PermissionError:
        _call("unshare", NEW_USERS | NEW_MOUNTS)
        for name, text in ("setgroups", "deny"), ("uid_map", f"{user} {user} 1"), ("gid_map", f"{group} {group} 1"):
            Path("/proc/self", name).write_text(text)
    _mount("none", "/", flags=RECURSIVE | PRIVATE)  # or the rest of the machine would see what follows
    _mount("tmpfs", view.origin.parent, "tmpfs")
    view.origin.mkdir()
    if not _overlay(view):
        _mount(view.home, view.origin, flags=BIND | RECURSIVE)
    _mount(view.root, view.home, flags=BIND)
    # The suite itself is the same in every version.
    if SUITE.is_relative_to(view.home) and SUITE.resolve() == SUITE and SUITE.is_dir():
        _mount(view.origin / SUITE.relative_to(view.home), SUITE, flags=BIND)


def _overlay(view: View) -> bool:
    mounted = (line.split()[4] for line in Path("/proc/self/mountinfo").read_bytes().splitlines())
    if any(point.replace(rb"\040", b" ").startswith(bytes(view.home) + b"/") for point in mounted):
        return False  # an overlay would hide it
    with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
        options = []
        for key, folder in ("lowerdir", view.home), ("upperdir", view.upper), ("workdir", view.folder / "work"):
            folder.mkdir(exist_ok=True)
            descriptor = os.open(folder, os.O_PATH)  # a path might hold a comma or a colon
            stack.callback(os.close, descriptor)
            options.append(f"{key}=/proc/self/fd/{descriptor}")
        _mount("overlay", view.origin, "overlay", options=",".join(options))
        return True
    return False


def _join(pid: int) -> bool:
    with contextlib.suppress(OSError):
        for name in "user", "mnt":
            theirs = Path(f"/proc/{pid}/ns/{name}")
            if not theirs.samefile(f"/proc/self/ns/{name}"):
                with theirs.open("rb") as namespace:
                    _call("setns", namespace.fileno(), 0)
        return True
    return False


def _mount(source: Path | str, target: Path | str, kind: str = "", flags: int = 0, options: str = "") -> None:
    _call("mount", *map(os.fsencode, (source, target, kind)), ctypes.c_ulong(flags), options.encode())


def _call(function: str, *arguments: object) -> None:
    if getattr(ctypes.CDLL(None, use_errno=True), function)(*arguments):
        raise OSError(number := ctypes.get_errno(), f"{function}: {os.strerror(number)}")
