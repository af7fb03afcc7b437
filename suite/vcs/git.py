"""The few things that the suite asks of git."""

from __future__ import annotations

import contextlib
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterable
from pathlib import Path

from suite.errors import UsageError

MOST_UNTRACKED = 1000
DEFAULT_BRANCHES = "origin/HEAD", "origin/main", "main", "master"


def _run(folder: Path | str, *arguments: str, **environment: str) -> subprocess.CompletedProcess[str]:
    command, variables = ["git", "-C", str(folder), *arguments], os.environ | {"GIT_OPTIONAL_LOCKS": "0"} | environment
    try:
        done = subprocess.run(command, capture_output=True, env=variables)
    except FileNotFoundError:
        return subprocess.CompletedProcess(command, 127, "", "git is not installed")
    return subprocess.CompletedProcess(command, done.returncode, os.fsdecode(done.stdout), os.fsdecode(done.stderr))


def ask(folder: Path | str, *arguments: str, **environment: str) -> str | None:
    """Git's answer, or None where it has none, as outside a repository."""
    done = _run(folder, *arguments, **environment)
    return done.stdout.rstrip("\n") if done.returncode == 0 else None


def listing(folder: Path | str, *arguments: str, **environment: str) -> list[str]:
    """The answer to a command that was given -z."""
    return [entry for entry in (ask(folder, *arguments, **environment) or "").split("\0") if entry]


def root(folder: Path) -> Path | None:
    top = ask(folder, "rev-parse", "--show-toplevel")
    return Path(top) if top else None


def commit(folder: Path | str, ref: str = "HEAD") -> str | None:
    return ask(folder, "rev-parse", "--verify", "--quiet", "--end-of-options", f"{ref}^{{commit}}")


def require_commit(folder: Path, ref: str) -> str:
    """The commit that a user's ref names, or an error that says how to fetch it."""
    if (opened := _run(folder, "rev-parse", "--show-toplevel", LC_ALL="C")).returncode:
        outside = opened.stderr.startswith("fatal: not a git repository (or any")
        why = f"{folder} is not in a git repository." if outside else " ".join(opened.stderr.split())
        raise UsageError(f"Cannot look up {ref}: {why}")
    if found := commit(folder, ref):
        return found
    if commit(folder, f"origin/{ref}"):
        raise UsageError(f"{ref} is not a commit here. Did you mean origin/{ref}?")
    # A CI clone often tracks one branch, and then a plain `git fetch` brings no other.
    everything = "--tags origin '+refs/heads/*:refs/remotes/origin/*'"
    if ask(folder, "rev-parse", "--is-shallow-repository") == "true":
        raise UsageError(f"{ref} is not in this shallow clone. Fetch it with: git fetch --unshallow {everything}")
    raise UsageError(f"{ref} is not a commit here. If it is on the remote, fetch it with: git fetch {everything}")


def dirty(folder: Path) -> bool:
    return bool(ask(folder, "status", "--porcelain", "--untracked-files=no"))


def renames(top: Path, commit: str) -> dict[str, str]:
    """The working tree's path for each of a commit's scripts and config files that git finds renamed."""
    kinds = "--", "*.py", "*.yaml"
    with tempfile.TemporaryDirectory() as folder:
        # Git finds renames only among the files in the index, so a copy of it is told of those not yet added.
        index = {"GIT_INDEX_FILE": f"{folder}/index"}
        with contextlib.suppress(OSError):
            shutil.copy2(top / str(ask(top, "rev-parse", "--git-path", "index")), index["GIT_INDEX_FILE"])
        if new := listing(top, "ls-files", "-z", "--others", "--exclude-standard", *kinds)[:MOST_UNTRACKED]:
            ask(top, "--literal-pathspecs", "add", "--intent-to-add", "--", *new, **index)
        found = listing(top, "diff-index", "-z", "-M", "--name-status", "--diff-filter=R", commit, *kinds, **index)
    return dict(zip(found[1::3], found[2::3], strict=True))


def relocated(entries: list[str], home: Path, checkout: Path) -> list[str]:
    """A search path for a checkout. An entry that leads into the working tree would bring that version's code."""

    def moved(entry: str) -> str:
        path = Path(entry).resolve()
        inside = checkout / path.relative_to(home) if Path(entry).is_absolute() and path.is_relative_to(home) else None
        return str(inside) if inside and inside.exists() and inside.resolve() != path else entry

    return list(map(moved, entries))


def ancestry(folder: Path | str, ref: str = "HEAD", most: int = 10_000) -> list[str]:
    """A commit and its ancestors, each before its parents."""
    return (ask(folder, "rev-list", "--topo-order", f"--max-count={most}", ref, "--") or "").split()


def default_branch(folder: Path | str) -> str:
    """Its tip, or HEAD where there is none."""
    return _latest(folder, [commit(folder, name) for name in DEFAULT_BRANCHES])


def merge_base(folder: Path | str) -> str:
    """Where this branch left the default branch; HEAD on that branch, or where there is none."""
    return _latest(folder, [ask(folder, "merge-base", "HEAD", name) for name in DEFAULT_BRANCHES])


def _latest(folder: Path | str, commits: list[str | None]) -> str:
    """A local main may be ahead of the remote's or behind it."""
    later = any(commits) and ask(folder, "merge-base", "--independent", *filter(None, commits))
    return later.partition("\n")[0] if later else "HEAD"


def user(folder: Path) -> str | None:
    return ask(folder, "config", "user.name")


def ignore(folder: Path, names: Iterable[str]) -> None:
    """Give a folder a `.gitignore` for those names, unless it has one, or it is a folder that the user commits."""
    with contextlib.suppress(OSError):
        file = folder / ".gitignore"
        if not (file.exists() or Path.cwd().is_relative_to(folder.resolve()) or ask(folder, "ls-files")):
            lines = ["# Written by paddle-regression-suite.", *(f"/{name}" for name in (file.name, *names))]
            file.write_text("\n".join(lines) + "\n", encoding="utf-8")
