"""Another commit's files in a folder of our own. The repository is left as it was, and nothing is fetched."""

from __future__ import annotations

import os
import shlex
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from suite.errors import UsageError
from suite.vcs import git

SUBMODULE = "160000"


def export(home: Path, commit: str, target: Path) -> list[str]:
    """Write a commit and its submodules to `target`. Return what `submodules` does."""
    repository = _git_folder(home, "--absolute-git-dir")
    if not _write(repository, commit, target):
        raise UsageError(f"git could not check out {commit[:10]}. Fetch it whole with: git fetch origin {commit}")
    return submodules(home, commit, target)


def submodules(home: Path, commit: str, target: Path) -> list[str]:
    """Fill a checkout's submodules. Return a sentence for each that is in use here and lacks the commit needed."""
    common = _git_folder(home, "--git-common-dir")
    # Each worktree keeps its own clones of the submodules, and any of them will do.
    repositories = [_git_folder(home, "--absolute-git-dir"), common, *common.glob("worktrees/*")]
    return list(_fill(repositories[0], commit, target, repositories, [home, common.parent]))


def _fill(repository: Path, commit: str, target: Path, clones: list[Path], trees: list[Path]) -> Iterator[str]:
    """A submodule's objects lie in its own folder, or under `modules/` and its name, even once it is removed."""
    names = _names(target / ".gitmodules")
    for entry in git.listing(target, "ls-tree", "-r", "-z", commit, GIT_DIR=str(repository), GIT_WORK_TREE=str(target)):
        about, _, path = entry.partition("\t")
        mode, _, wanted = about.split()
        if mode != SUBMODULE:
            continue
        folders = [tree / path for tree in trees]
        places = [*(each / ".git" for each in folders), *(each / "modules" / names.get(path, path) for each in clones)]
        places = [place for place in places if place.exists()]
        shutil.rmtree(target / path, ignore_errors=True)
        (target / path).mkdir(parents=True, exist_ok=True)
        if source := next((place for place in places if _write(place, wanted, target / path)), None):
            yield from _fill(source, wanted, target / path, places, folders)
        elif places:
            fetch = shlex.join(["git", "-C", str(folders[0]), "fetch", "origin", wanted])
            yield f"its submodule {path} is at {wanted[:10]}, which is not here. Fetch it with: {fetch}"


def _names(gitmodules: Path) -> dict[str, str]:
    """By path."""
    found = git.listing(gitmodules.parent, "config", "-z", "--file", gitmodules.name, "--get-regexp", r"\.path$")
    pairs = (entry.split("\n", 1) for entry in found if "\n" in entry)
    return {path: key.removeprefix("submodule.").removesuffix(".path") for key, path in pairs}


def _git_folder(home: Path, which: str) -> Path:
    return (home / (git.ask(home, "rev-parse", which) or ".git")).resolve()


def _write(repository: Path, commit: str, target: Path) -> bool:
    target.mkdir(parents=True, exist_ok=True)
    commands = ["read-tree", "--no-sparse-checkout", "--no-recurse-submodules", commit], ["checkout-index", "--all"]
    with tempfile.TemporaryDirectory() as folder:
        where = {"GIT_DIR": str(repository), "GIT_WORK_TREE": str(target), "GIT_INDEX_FILE": f"{folder}/index"}
        return all(git.ask(target, *command, **where) is not None for command in commands)


def link_ignored(home: Path, checkout: Path) -> None:
    """Data that git ignores belongs to no commit, and a script expects it at the same relative path."""
    for name in git.listing(home, "ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory"):
        if "__pycache__" not in name:
            _link(home / name, checkout / name, checkout)
    for entry in git.listing(home, "ls-files", "-z", "--stage"):
        path = entry.partition("\t")[2]
        if entry.startswith(SUBMODULE) and (home / path / ".git").exists() and (checkout / path).is_dir():
            link_ignored(home / path, checkout / path)


def _link(original: Path, link: Path, checkout: Path) -> None:
    if link.parent.is_dir() and link.parent.resolve().is_relative_to(checkout) and not os.path.lexists(link):
        link.symlink_to(original)
