"""A worktree of our own. Its HEAD, index and bisect state are apart from the user's."""

from __future__ import annotations

import contextlib
import os
import re
import subprocess
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from suite.errors import CannotJudgeError, UsageError
from suite.runtime.launch import interrupt, scratch
from suite.tools.bisect.probe import Mark, Probe
from suite.vcs import checkout, git

NO_HOOKS = "-c", f"core.hooksPath={os.devnull}"
REDIRECTING = "GIT_DIR", "GIT_COMMON_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE"
"""Git sets these for hooks and aliases. They would aim our forced checkouts at the user's own tree."""


@dataclass(frozen=True)
class Worktree:
    home: Path
    path: Path

    def git(self, *arguments: str) -> str:
        return _insist(self.path, *arguments)

    def check_out(self, commit: str) -> None:
        self.git("clean", "-ffdxq")  # links, bytecode, and whatever the last probe wrote
        self.git("checkout", "--quiet", "--force", "--no-recurse-submodules", "--detach", commit)
        checkout.submodules(self.home, commit, self.path)  # a probe that needs one which is not here is skipped
        checkout.link_ignored(self.home, self.path)

    def ignoring_links(self) -> dict[str, str]:
        """Variables under which a probe hands our links on to the other version: `data/` does not ignore a link."""
        everything = self.path.with_suffix(".ignore")
        everything.write_text("*\n")
        n = int(os.environ.get("GIT_CONFIG_COUNT") or 0)
        setting = {f"GIT_CONFIG_KEY_{n}": "core.excludesFile", f"GIT_CONFIG_VALUE_{n}": str(everything)}
        return setting | {"GIT_CONFIG_COUNT": str(n + 1)}


@contextlib.contextmanager
def added(home: Path, commit: str, path: Path) -> Iterator[Worktree]:
    for name in REDIRECTING:
        os.environ.pop(name, None)
    with scratch.removing(path, then='git worktree remove --force "$0"', cwd=home):
        _insist(home, "worktree", "add", "--detach", str(path), commit)
        yield Worktree(home, path)


def _insist(folder: Path, *arguments: str) -> str:
    answer = git.ask(folder, *NO_HOOKS, *arguments)
    interrupt.check()
    if answer is None:
        raise CannotJudgeError(f"`git {' '.join(arguments)}` failed in {folder}.")
    return answer


QUESTION = "suite-bisect-asks"
RELAY = f'echo {QUESTION}; read -r status; exit "${{status:-255}}"'
"""What git runs for each commit: it asks this process, and aborts the search if there is no answer."""
STATUS = {"good": 0, "bad": 1, "skip": 125}


@dataclass
class Commits:
    good: str
    bad: str
    tree: Worktree
    inside: Path
    """The user's working directory, from the top of the repository."""
    arguments: list[str]
    noun: str = "commit"

    def label(self, candidate: str) -> str:
        return self.tree.git("log", "--max-count=1", "--no-show-signature", "--format=%h %s", candidate, "--")

    def prepare(self, candidate: str) -> Probe:
        self.tree.check_out(candidate)
        workdir = self.tree.path / self.inside
        workdir.mkdir(parents=True, exist_ok=True)
        environment = self.tree.ignoring_links()
        if entries := os.environ.get("PYTHONPATH"):
            relocated = git.relocated(entries.split(os.pathsep), self.tree.home, self.tree.path)
            environment["PYTHONPATH"] = os.pathsep.join(relocated)
        arguments = [into_worktree(each, self.tree) for each in self.arguments]
        return Probe(workdir, [*arguments, f"against={self.good}"], environment)

    def search(self, mark: Callable[[str], Mark]) -> list[str]:
        self.tree.git("bisect", "start", "--no-checkout", self.bad, self.good, "--")
        said = self._run(mark) if len(self._suspects()) > 1 else ""
        *undecided, bad = self._suspects()
        skipped = self.tree.git("rev-parse", "--glob=refs/bisect/skip-*").split()
        if not set(undecided) <= set(skipped):
            raise CannotJudgeError(f"git bisect stopped early: {said.strip()}")
        return [*undecided, bad]

    def _suspects(self) -> list[str]:
        """From git's refs, since its messages are translated."""
        span = "refs/bisect/bad", "--not", "--glob=refs/bisect/good-*"
        return self.tree.git("rev-list", "--topo-order", "--reverse", *span, "--").split()

    def _run(self, mark: Callable[[str], Mark]) -> str:
        """Answer git's questions until it has none, and return its last words."""
        command = ["git", *NO_HOOKS, "bisect", "run", "sh", "-c", RELAY]
        pipe, said = subprocess.PIPE, b""
        with subprocess.Popen(
            command, cwd=self.tree.path, stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT, start_new_session=True
        ) as process:
            assert process.stdin and process.stdout
            for said in process.stdout:
                if said.endswith(f"{QUESTION}\n".encode()):
                    process.stdin.write(b"%d\n" % STATUS[mark(self.tree.git("rev-parse", "BISECT_HEAD"))])
                    process.stdin.flush()
        return said.decode(errors="replace")


@contextlib.contextmanager
def between(good_ref: str, bad_ref: str, arguments: list[str], workdir: Path, scratch: Path) -> Iterator[Commits]:
    good, bad = (git.require_commit(workdir, ref) for ref in (good_ref, bad_ref))
    base, root = git.ask(workdir, "merge-base", good, bad), git.root(workdir)
    if good == bad:
        raise UsageError(f"{good_ref} and {bad_ref} are the same commit. Uncommitted changes are not searched.")
    if base != good:
        advice = f" They part at {base[:10]}: try that as GOOD." if base and base != bad else " GOOD comes first."
        raise UsageError(f"{good_ref} is not an ancestor of {bad_ref}.{advice}")
    assert root
    with added(root, bad, scratch / "bisect") as tree:
        yield Commits(good, bad, tree, workdir.relative_to(root), [moved(each, workdir, root) for each in arguments])


def into_worktree(argument: str, tree: Worktree) -> str:
    """A model's absolute path to a tracked file must lead to each commit's own."""

    def followed(found: re.Match[str]) -> str:
        moved = f"{tree.path}{found[1]}"
        return moved if os.path.lexists(moved) else found[0]

    inside = rf"(?<![^\s=,:'\"\[]){re.escape(str(tree.home))}(/[^\s,:'\"\]]*)"
    return re.sub(inside, followed, argument) if argument.lstrip("+").startswith("model.") else argument


def moved(argument: str, workdir: Path, root: Path) -> str:
    """An argument as it must read in the worktree: code comes from there, and data and interpreters stay put."""
    key, _, value = argument.partition("=")
    code = key in ("model.file", "--config-dir")
    if value in ("", "null") or not (code or key == "data.root" or (key == "python" and "/" in value)):
        return argument
    path = Path(os.path.normpath(workdir / Path(value.strip("'\"")).expanduser()))  # a venv's python is a link
    versioned = code and path.resolve().is_relative_to(root)
    return f"{key}={os.path.relpath(path.resolve(), workdir) if versioned else path}"
