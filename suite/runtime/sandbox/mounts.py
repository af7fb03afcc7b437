"""Where the system allows a mount namespace, a sandbox is mounted in the working tree's place.

Then even other programs reach the sandbox by the working tree's full path, and an overlay takes what they write
through a stand-in.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import socket
from pathlib import Path

from suite.runtime.sandbox.files import SUITE
from suite.runtime.sandbox.sandbox import Sandbox

NEW_MOUNTS, NEW_USERS = 0x20000, 0x10000000
BIND, RECURSIVE, PRIVATE = 0x1000, 0x4000, 0x40000
HOLDER, WORK = "holder-", "work"


def enter(sandbox: Sandbox) -> bool:
    """A node's first rank makes the namespace, and the others join it. The process must have only one thread."""
    if sandbox.base.is_relative_to(sandbox.home):
        return False
    holder = sandbox.folder / f"{HOLDER}{socket.gethostname()}"
    with sandbox.alone():
        if holder.exists():
            return bool(pid := holder.read_text()) and _join(int(pid))
        holder.touch()
        with contextlib.suppress(OSError):
            if _possible(sandbox):
                _make(sandbox)
                holder.write_text(str(os.getpid()))
                return True
    return False


def _possible(sandbox: Sandbox) -> bool:
    """Tried in a child: Ubuntu 24.04 grants the namespace, refuses the mounts, and leaves no way back."""
    if pid := os.fork():
        return os.waitpid(pid, 0)[1] == 0
    try:
        _make(sandbox)
        os._exit(0)
    finally:
        os._exit(1)


def _make(sandbox: Sandbox) -> None:
    user, group = os.geteuid(), os.getegid()
    try:
        _call("unshare", NEW_MOUNTS)
    except PermissionError:
        _call("unshare", NEW_USERS | NEW_MOUNTS)
        for name, text in ("setgroups", "deny"), ("uid_map", f"{user} {user} 1"), ("gid_map", f"{group} {group} 1"):
            Path("/proc/self", name).write_text(text)
    _mount("none", "/", flags=RECURSIVE | PRIVATE)  # or the rest of the machine would see what follows
    _mount("tmpfs", sandbox.origin.parent, "tmpfs")
    sandbox.origin.mkdir()
    if not _overlay(sandbox):
        _mount(sandbox.home, sandbox.origin, flags=BIND | RECURSIVE)
    _mount(sandbox.root, sandbox.home, flags=BIND)
    # The suite itself is the same in every version.
    if SUITE.is_relative_to(sandbox.home) and SUITE.resolve() == SUITE and SUITE.is_dir():
        _mount(sandbox.origin / SUITE.relative_to(sandbox.home), SUITE, flags=BIND)


def _overlay(sandbox: Sandbox) -> bool:
    mounted = (line.split()[4] for line in Path("/proc/self/mountinfo").read_bytes().splitlines())
    if any(point.replace(rb"\040", b" ").startswith(bytes(sandbox.home) + b"/") for point in mounted):
        return False  # an overlay would hide it
    with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
        options = []
        for key, folder in (
            ("lowerdir", sandbox.home),
            ("upperdir", sandbox.upper),
            ("workdir", sandbox.folder / WORK),
        ):
            folder.mkdir(exist_ok=True)
            descriptor = os.open(folder, os.O_PATH)  # a path might hold a comma or a colon
            stack.callback(os.close, descriptor)
            options.append(f"{key}=/proc/self/fd/{descriptor}")
        _mount("overlay", sandbox.origin, "overlay", options=",".join(options))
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
