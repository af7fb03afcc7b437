"""The few things that the suite asks of git."""

from __future__ import annotations

import os
import subprocess
from pathlib import Path

from suite.errors import UsageError


def ask(folder: Path | str, *arguments: str, **environment: str) -> str | None:
    """Git's answer, or None where it has none, as outside a repository."""
    try:
        done = subprocess.run(
            ["git", "-C", str(folder), *arguments],
            capture_output=True,
            encoding="utf-8",
            errors="surrogateescape",
            env=os.environ | {"GIT_OPTIONAL_LOCKS": "0"} | environment,
        )
    except FileNotFoundError:
        return None
    return done.stdout.rstrip("\n") if done.returncode == 0 else None


def root(folder: Path) -> Path | None:
    top = ask(folder, "rev-parse", "--show-toplevel")
    return Path(top) if top else None


def commit(folder: Path | str, ref: str = "HEAD") -> str | None:
    return ask(folder, "rev-parse", "--verify", "--quiet", "--end-of-options", f"{ref}^{{commit}}")


def require_commit(folder: Path, ref: str) -> str:
    """The commit that a user's ref names, or an error that says how to fetch it."""
    if root(folder) is None:
        raise UsageError(f"Cannot look up {ref}: {folder} is not in a git repository.")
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


def export(folder: Path, commit: str, target: Path) -> None:
    """Write a commit's files to `target` through an index of our own: the repository is left as it was."""
    target.mkdir(parents=True)
    index = str(target.with_suffix(".index"))
    for command in (["read-tree", "--no-sparse-checkout", commit], ["checkout-index", "--all", f"--prefix={target}/"]):
        if ask(folder, *command, GIT_INDEX_FILE=index) is None:
            raise UsageError(f"git could not check out {commit[:10]}. Fetch it whole with: git fetch origin {commit}")


def link_ignored(home: Path, checkout: Path) -> None:
    """Data that git ignores belongs to no commit, and a script expects it at the same relative path."""
    listing = ask(home, "ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory") or ""
    for name in filter(None, listing.split("\0")):
        link = checkout / name
        if "__pycache__" not in name and link.parent.is_dir() and not (link.exists() or link.is_symlink()):
            link.symlink_to(home / name)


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


def merge_base(folder: Path | str) -> str:
    """Where this branch left the default branch; HEAD on that branch, or where there is none."""
    bases = [ask(folder, "merge-base", "HEAD", name) for name in ("origin/HEAD", "origin/main", "main", "master")]
    if not any(bases):
        return "HEAD"
    # A local main may be ahead of the remote's or behind it: take the later point.
    later = ask(folder, "merge-base", "--independent", *filter(None, bases))
    return later.partition("\n")[0] if later else "HEAD"


def user(folder: Path) -> str | None:
    return ask(folder, "config", "user.name")
