"""A worktree of our own. Its HEAD, index and bisect state are apart from the user's."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from suite import checkout, git
from suite.errors import CannotJudgeError
from suite.runtime.launch import interrupt, scratch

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
