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

from suite.gate import writes
from suite.runtime.sandbox import entering, survey
from suite.runtime.sandbox.keeper import Sandboxes
from suite.schema.case import Component
from suite.schema.verdict import CaseVerdict, Finding
from suite.vcs import checkout
from tests.records import composed
from tests.support import REPOSITORY, Project

LARGE = 2**21
WORKER = """
import os, pickle, shutil, subprocess, sys, tempfile
from pathlib import Path
from suite.runtime.sandbox import entering, mounts
sandbox, mounting, code = pickle.load(sys.stdin.buffer)
if not mounting:
    mounts.enter = lambda sandbox: False
os.chdir(entering.enter(sandbox))
HOME = sandbox.home
exec(code)
"""
VANDAL = """
Path("notes.txt").write_text("new")
Path("cache/made.txt").write_text("new")
open("cache/small.txt", "a").write("more")
with open("cache/large.bin", "r+b") as file:
    file.write(b"new")
Path("cache/next.bin").write_text("new")
os.replace("cache/next.bin", "cache/other.bin")
Path("many/7/made.txt").write_text("new")
shutil.rmtree("many/3")
os.rename("saved", "saved.old")
Path("elsewhere/shared.txt").write_text("new")
subprocess.run("echo new > by_child.txt; echo new > train.py; echo new > cache/net.pdiparams", shell=True)
"""
LISTING = """
for folder, _, names in sorted(os.walk(".")):
    for name in sorted(names) if not folder.startswith(("./.git", "./elsewhere")) else ():
        print(folder, name, Path(folder, name).read_bytes()[:8])
print(Path("elsewhere/shared.txt").read_text(), Path("../beside.txt").read_text())
"""


def can_mount():
    return (
        subprocess.run(["unshare", "-Urm", "mount", "-t", "tmpfs", "none", "/mnt"], capture_output=True).returncode == 0
    )


class Site:
    """A repository with every kind of file, and a job's sandboxes of it."""

    def __init__(self, folder, mounting):
        self.project, self.mounting, self.folder = Project(folder / "my repo"), mounting, folder
        self.home = self.project.path
        for name in "train.py", "cache/small.txt", "../beside.txt", "../outside/shared.txt":
            self.project.write(name, "old")
        for name in "cache/large.bin", "cache/other.bin", "cache/net.pdiparams", "saved/model.bin":
            os.truncate(self.project.write(name, "old"), LARGE)
        for number in range(30):
            self.project.write(f"many/{number}/sample.txt", "old")
        (self.home / "elsewhere").symlink_to(folder / "outside")
        self.project.write(".gitignore", "cache\nmany\nsaved*\nelsewhere\n")
        self.commit = self.project.commit("base")

    def job(self, discard=False):
        tree = replace(composed().tree, root=str(self.home), workdir=str(self.home))
        self.case = replace(composed(), tree=tree, discard_writes=discard)
        root = Path(tempfile.mkdtemp(dir=self.project.temporary))
        checkout.export(self.home, self.commit, root)
        checkout.link_ignored(self.home, root)
        self.other = replace(self.case, tree=replace(tree, root=str(root), workdir=str(root), home=str(self.home)))
        self.sandboxes = Sandboxes(self.home, Path(tempfile.mkdtemp(dir=self.project.temporary)), (), discard)

    def start(self, sandbox, code):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        process = subprocess.Popen(
            [sys.executable, "-S", "-c", WORKER], cwd=REPOSITORY, env=self.project.environment, **pipes
        )
        process.stdin.write(pickle.dumps((sandbox, self.mounting, textwrap.dedent(code))))
        process.stdin.flush()
        return process

    def run(self, sandbox, code):
        process = self.start(sandbox, code)
        said = process.communicate()[0].decode()
        assert process.returncode == 0
        return said

    def launch(self, code, mode="verified", other=False):
        with self.sandboxes.for_ranks(self.other if other else self.case, mode) as sandbox:
            return self.run(sandbox, code)

    def listing(self):
        code = f"import os\nfrom pathlib import Path\n{LISTING}"
        return subprocess.check_output([sys.executable, "-S", "-c", code], cwd=self.home, text=True)

    def verdict(self, *findings):
        blank = CaseVerdict("script", "single", 1, "cpu", "fail" if findings else "pass", "", findings=list(findings))
        return writes.reported(blank, self.case, self.sandboxes)


@pytest.fixture(params=["mounted", "unmounted"])
def site(request, tmp_path, monkeypatch):
    if request.param == "mounted" and not can_mount():
        pytest.skip("this system allows no mount namespace")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(survey, "MOST_IN_FOLDER", 20)
    return Site(tmp_path, request.param == "mounted")


@pytest.mark.parametrize("discard", [False, True])
def test_no_launch_sees_what_another_wrote_but_one_that_resumes(site, discard):
    before = site.listing()
    site.job(discard)
    with site.sandboxes.for_helper(site.case) as helper:
        left = site.launch(VANDAL + LISTING)
        assert site.run(helper, LISTING + VANDAL) == before
    assert site.listing() == (before if discard else left) and left != before
    assert site.launch(LISTING + "Path('resumed.txt').touch()", "resumed") == left
    for mode, other in ("verified", True), ("timed", True), ("verified", False), ("timed", False):
        assert site.launch(LISTING + VANDAL, mode, other) == before
    assert site.listing() == (before if discard else left)
    verdict = site.verdict()
    assert (verdict.status, verdict.writes_discarded) == ("pass", discard)
    assert not site.sandboxes.writes.escaped
    assert {"notes.txt", "by_child.txt", "train.py", "cache/large.bin", "many/7/made.txt"} <= set(verdict.written)
    assert "cache/next.bin" not in verdict.written


def test_a_view_is_restored_before_it_is_used_again(site):
    site.job(discard=True)
    site.launch("pass")
    adding = "print(os.listdir('cache'), os.stat('train.py').st_ino); os.makedirs('cache/a/b'); open('cache/a/c', 'w')"
    assert site.launch(adding, "timed") == site.launch(adding, "timed")


def test_large_files_are_read_in_place(site):
    site.job(discard=True)
    inodes = site.launch("print(os.stat('cache/large.bin').st_ino, os.stat('many/1/sample.txt').st_ino)")
    assert inodes.split() == [
        str((site.home / name).stat().st_ino) for name in ("cache/large.bin", "many/1/sample.txt")
    ]


def test_the_ranks_of_a_launch_share_their_view(site):
    site.job(discard=True)
    path = "(Path('many').resolve() if Path.cwd() == HOME else Path('many')) / 'made.txt'"
    with site.sandboxes.for_ranks(site.case, "verified") as sandbox:
        first = site.start(sandbox, f"({path}).write_text('made'); print(flush=True); sys.stdin.read()")
        first.stdout.readline()
        assert site.run(sandbox, "print(Path('many/made.txt').read_text())") == "made\n"
        first.communicate()
    assert not (site.home / "many/made.txt").exists()


def test_a_write_by_full_path_is_diverted_or_else_is_no_pass(site):
    site.job(discard=True)
    site.launch("(HOME / 'cache/made.txt').write_text('new')")
    verdict, reached = site.verdict(), (site.home / "cache/made.txt").exists()
    assert (verdict.status, reached) == (("pass", False) if site.mounting else ("error", True))
    assert "cache/made.txt" in (verdict.written if site.mounting else verdict.reason)


def test_a_cache_read_by_full_path_is_hidden_or_else_is_no_pass(site):
    site.job()
    code = "path = HOME / 'cache/made.txt'; print(path.read_text() if path.exists() else path.write_text('new'))"
    site.launch(code)
    seen = site.launch(code, other=True)
    assert (seen, site.verdict().status) == (("3\n", "pass") if site.mounting else ("new\n", "error"))


def test_a_large_file_that_a_child_overwrites_is_not_shown_to_others(site):
    site.job()
    site.launch("subprocess.run('echo new > cache/large.bin', shell=True)")
    assert site.launch("print(os.path.exists('cache/large.bin'))", other=True) == "False\n"
    assert site.verdict().written == ["cache/large.bin"]


def test_what_an_earlier_run_left_is_named_and_kept_from_the_other_version(site):
    code = """
        path = Path("cache/features/all.txt")
        print(path.parent.exists() and path.read_text())
        path.parent.exists() or (path.parent.mkdir(), path.write_text("cached"))
    """
    site.job()
    site.launch(code)
    site.job()
    assert (site.launch(code), site.launch(code, other=True)) == ("cached\n", "False\n")
    message = site.verdict(Finding("drift", "fail", "changed")).findings[0].message
    assert message.startswith("changed. It read cache/features/all.txt, left by an earlier run.")
    assert "discard_writes=true" in message


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("--config '{home}/a.yaml' -n 3", ["--config", "/sandbox/a.yaml", "-n", "3"]),
        (["--data={home}", "{home}/a,{home}/b"], ["--data=/sandbox", "/sandbox/a,/sandbox/b"]),
        (["{alias}/a.yaml"], ["/sandbox/a.yaml"]),
        (["{home}2/a", "/x{home}/a", "{home}/../a", 3], ["{home}2/a", "/x{home}/a", "{home}/../a", 3]),
    ],
)
def test_an_absolute_path_into_the_repository_follows_the_version(tmp_path, given, expected):
    home, alias = tmp_path / "my repo", tmp_path / "alias"
    home.mkdir()
    alias.symlink_to(home)

    def filled(value):
        if isinstance(value, list):
            return list(map(filled, value))
        return value.format(home=home, alias=alias) if isinstance(value, str) else value

    tree = replace(composed().tree, root=str(home), workdir=str(home))
    case = replace(composed(), tree=tree, model=Component("script", "Script", {"args": filled(given)}))
    assert entering.moved(case, Path("/sandbox")).model.options["args"] == filled(expected)
