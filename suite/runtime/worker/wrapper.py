"""Runs a user's command in a sandbox, up to the moment at which it starts Paddle's launcher or begins to train.

Each interpreter announces itself, and waits for an answer. One whose PYTHONPATH a wrapper has replaced cannot, and is
found in /proc instead: the launcher does nothing before it has imported Paddle, which takes seconds.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import pickle
import re
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from suite.config.command_line import Invocation
from suite.runtime.sandbox import children, entering, landlock, redirects
from suite.runtime.worker import prepared, reaping
from suite.schema.messages import Discovery, Process, Sighting

POLL = 0.02
SHELLS_OWN = "_", "PWD", "OLDPWD", "SHLVL"


def main() -> None:
    search: Discovery = pickle.load(sys.stdin.buffer)
    reaping.die_with_parent(signal.SIGTERM)
    reaping.fork_under_keeper()
    tree = entering.moved(search.case, entering.enter(search.sandbox, str(search.folder))).tree
    found = Watcher(search).follow(tree.workdir)
    (search.folder / "answer").write_bytes(pickle.dumps(found))


class Watcher:
    def __init__(self, search: Discovery) -> None:
        self._search = search
        self._site = search.folder / "site"
        self._site.mkdir()
        (self._site / "sitecustomize.py").symlink_to(Path(__file__).with_name("announcing.py"))
        self._environment = os.environ | {"TMPDIR": str(search.folder / "tmp")}
        (search.folder / "tmp").mkdir()
        self._files = prepared.Preparation(search.sandbox)
        self._seen: dict[tuple[str, ...], tuple[Process, prepared.Changed]] = {}
        """Each with what had been written when it started."""
        self._ours = {os.getpid(): True}
        self._silent: tuple[str, ...] | None = None
        """The last that loaded Paddle, and cannot say whether it trains."""

    def follow(self, workdir: str) -> Sighting:
        line = re.sub(r"(?<!\S)PYTHONPATH=", lambda name: f"{name[0]}{self._site}:", self._search.line)
        entries = filter(None, [str(self._site), os.environ.get("PYTHONPATH")])
        variables = self._environment | {"PYTHONPATH": ":".join(entries), "PWD": workdir}
        shell = [shutil.which("bash") or "sh", "-c", line]
        start = functools.partial(redirects.Starter(children.inherited(), reading=True).run, subprocess.Popen)
        # A wrapper's `pkill` must not end its user's real job.
        command = start(
            shell, cwd=workdir, env=variables, stdin=subprocess.DEVNULL, preexec_fn=landlock.confine_signals
        )
        chosen, since = None, time.monotonic()
        while not chosen and time.monotonic() - since < self._search.patience:
            known = len(self._seen)
            chosen = self._listen() or next(filter(None, map(self._look_at, self._descendants())), None)
            since = time.monotonic() if len(self._seen) > known else since
            if command.poll() is not None and _childless():
                break
            time.sleep(POLL)
        status = command.poll()
        reaping.kill_children()  # with no chance to tidy away what the ranks will need
        started = [process for process, _ in self._seen.values()]
        if not (chosen := chosen or self._silent):
            return Sighting(started, None, status)
        process, changed = self._seen[chosen]
        return Sighting(started, process, status, *self._files.keep(changed, self._search.folder / "prepared"))

    def _listen(self) -> tuple[str, ...] | None:
        for path in self._site.glob("*.json"):
            message = json.loads(path.read_text())
            argv = tuple(message["argv"])
            if not (message["trains"] and argv in self._seen):
                self._note(argv, message["python"], message["directory"], message["environment"])
            if message["trains"] or Invocation.of(argv).launches:
                return argv
            path.unlink()
        return None

    def _look_at(self, pid: int) -> tuple[str, ...] | None:
        def words(name: str) -> list[str]:
            return os.fsdecode((folder / name).read_bytes()).split("\0")[:-1]

        folder, ours = Path(f"/proc/{pid}"), map(str, (self._site, self._search.sandbox.aside, children.STARTUP))
        with contextlib.suppress(OSError):  # it has ended
            argv = tuple(words("cmdline"))
            environment = dict(each.partition("=")[::2] for each in words("environ"))
            directory, is_python = (folder / "cwd").readlink(), (folder / "exe").readlink().name.startswith("python")
            if not argv or argv != tuple(words("cmdline")) or any(each in " ".join(argv) for each in ours):
                return None
            if not is_python:
                self._seen.setdefault(argv, (Process(self._real(argv)), {}))
            elif str(self._site) not in environment.get("PYTHONPATH", "") or _isolated(argv):
                if argv not in self._seen:
                    python = argv[0] if "/" in argv[0] else shutil.which(argv[0], path=environment.get("PATH"))
                    self._note(argv, os.path.normpath(directory / (python or "")), str(directory), environment)
                self._silent = argv if b"/libpaddle." in (folder / "maps").read_bytes() else self._silent
                return argv if Invocation.of(argv).launches else None
        return None

    def _note(self, argv: tuple[str, ...], python: str, directory: str, environment: dict[str, str]) -> None:
        environment, given = children.without_ours(environment), children.without_ours(self._environment)
        entries = (environment.pop("PYTHONPATH", "") or str(self._site)).split(":")
        if entries := [os.path.normpath(Path(directory, entry)) for entry in entries if entry != str(self._site)]:
            environment["PYTHONPATH"] = ":".join(entries)
        own = {name: value for name, value in environment.items() if value != given.get(name)}
        variables = {name: self._real((value,))[0] for name, value in own.items() if name not in SHELLS_OWN}
        python, directory = self._real((python, directory))
        self._seen[argv] = Process(self._real(argv), python, directory, variables), self._files.so_far()

    def _real(self, texts: tuple[str, ...]) -> tuple[str, ...]:
        """Without a mount namespace, the command works in the sandbox's tree."""
        return tuple(text.replace(str(self._search.sandbox.tree), "") for text in texts)

    def _descendants(self) -> Iterator[int]:
        """Orphans too, since this process adopts them."""
        for pid in sorted(map(int, filter(str.isdecimal, os.listdir("/proc")))):  # noqa: PTH208 - far faster
            if self._ours.get(pid, True) and pid != os.getpid():
                with contextlib.suppress(OSError, ValueError):
                    state, parent = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[:2]
                    if self._ours.setdefault(pid, self._ours.get(int(parent), False)) and state != b"Z":
                        yield pid


def _childless() -> bool:
    """A command may leave its training to a process in the background."""
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return True
    return False


def _isolated(argv: tuple[str, ...]) -> bool:
    """Whether its options keep it from reading a `sitecustomize` on PYTHONPATH."""
    options = argv[1 : len(argv) - len(Invocation.of(argv).arguments)]
    return any(re.match(r"-[a-bd-ln-z]*[IES]", option) for option in options)
