"""Sandboxes, entered by plain Python processes: with a mount namespace, and as on a system that allows none."""

import os
import pickle
import subprocess
import sys
import tempfile
import textwrap
from dataclasses import replace
from pathlib import Path

import pytest

from suite.runtime.sandbox import landlock
from suite.runtime.sandbox.keeper import Sandboxes
from suite.vcs import checkout
from tests.records import composed
from tests.support import REPOSITORY, Project

LARGE = 2**21
WORKER = """
import os, pickle, shutil, subprocess, sys, tempfile
from pathlib import Path
from suite.runtime.sandbox import entering, landlock, mounts
sandbox, mounting, confining, first, code = pickle.load(sys.stdin.buffer)
if not mounting:
    mounts.enter = lambda sandbox: False
if not confining:
    landlock.version = lambda: 0
exec(first)
HOME, OUTSIDE = sandbox.home, sandbox.home.parents[1] / "outside"
os.chdir(entering.enter(sandbox, os.environ["TMPDIR"]) or HOME)
exec(code)
"""
needs_landlock = pytest.mark.skipif(landlock.version() < 3, reason="this kernel lacks Landlock")


def can_mount():
    trial = ["unshare", "-Urm", "mount", "-t", "tmpfs", "none", "/mnt"]
    return subprocess.run(trial, capture_output=True).returncode == 0


def contents(folder):
    """All that a write could change."""
    found = {}
    for path in folder.rglob("*"):
        status = path.lstat()
        held = path.readlink() if path.is_symlink() else path.is_file() and path.read_bytes()
        found[str(path.relative_to(folder))] = held, status.st_mode, status.st_nlink, status.st_mtime_ns
    return found


class Site:
    """A repository with every kind of file, a folder outside it, a user's home, and a job's sandboxes."""

    def __init__(self, folder, mounting=False, confining=True):
        (folder / "work").mkdir()
        self.project, self.mounting, self.confining = Project(folder / "work/my repo"), mounting, confining
        self.home, self.outside, self.user = self.project.path, folder / "outside", folder / "user"
        for name in "train.py", "cache/small.txt", "../beside.txt", "../linked/shared.txt":
            self.project.write(name, "old")
        for name in "a.txt", "b.txt", "out/step_100/model", "out/step_200/model", "../user/.cache/hub/model":
            self.project.write(self.outside / name, "old")
        for name in "cache/large.bin", "cache/other.bin", "cache/net.pdiparams", "saved/model.bin":
            os.truncate(self.project.write(name, "old"), LARGE)
        for number in range(30):
            self.project.write(f"many/{number}/sample.txt", "old")
        (self.home / "elsewhere").symlink_to(folder / "work/linked")
        (self.outside / "latest").symlink_to("out/step_200")
        self.project.write(".gitignore", "cache\nmany\nsaved*\nelsewhere\n")
        self.commit = self.project.commit("base")
        (folder / "scratch").mkdir()
        self.environment = self.project.environment | {"HOME": str(self.user), "TMPDIR": str(folder / "scratch")}
        self.environment |= {"XDG_CACHE_HOME": str(self.user / ".cache"), "PYTHONDONTWRITEBYTECODE": "1"}

    def job(self, discard=True):
        tree = replace(composed().tree, root=str(self.home), workdir=str(self.home))
        self.case = replace(composed(), tree=tree, discard_writes=discard)
        root = Path(tempfile.mkdtemp(dir=self.project.temporary))
        checkout.export(self.home, self.commit, root)
        checkout.link_ignored(self.home, root)
        self.other = replace(self.case, tree=replace(tree, root=str(root), workdir=str(root), home=str(self.home)))
        self.sandboxes = Sandboxes(self.home, Path(tempfile.mkdtemp(dir=self.project.temporary)), (), discard)
        return self.sandboxes.writes

    def start(self, sandbox, code, first="", python=sys.executable):
        """`first` runs before it enters, as the fork server's imports do."""
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        process = subprocess.Popen([python, "-c", WORKER], cwd=REPOSITORY, env=self.environment, **pipes)
        process.stdin.write(pickle.dumps((sandbox, self.mounting, self.confining, first, textwrap.dedent(code))))
        process.stdin.flush()
        return process

    def run(self, sandbox, code, **options):
        process = self.start(sandbox, code, **options)
        said = process.communicate()[0].decode()
        assert process.returncode == 0, said
        return said

    def launch(self, code, mode="verified", other=False, **options):
        with self.sandboxes.for_ranks(self.other if other else self.case, mode) as sandbox:
            return self.run(sandbox, code, **options)

    def for_real(self, code):
        names = f"{WORKER.split('from suite')[0]}HOME, OUTSIDE = Path.cwd(), Path({str(self.outside)!r})\n"
        command = [sys.executable, "-c", names + textwrap.dedent(code)]
        return subprocess.check_output(command, cwd=self.home, env=self.environment, text=True)
