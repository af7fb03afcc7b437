"""Whether a stored run belongs to the repository at hand.

No one name will do. A fork has another remote, a shallow clone lacks the first commit, and repositories that were made
from one template share it. So a run keeps where it came from, and each checkout judges by what it can see.

A run belongs if it was made under one of this checkout's remotes, over ssh or https alike; or if its commit is here,
unless it was made under another remote with uncommitted edits; or, where git cannot tell, if it was made in this folder
or the store lies inside it.
"""

from __future__ import annotations

import functools
import hashlib
import os
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

from suite.vcs import git

_URL = re.compile(r"(?:[\w+.-]+://(?:.*@)?([^/:]*)(?::\d*)?/|(?:[^/]*@)?([^/:]+):)([^?#]*)")
"""`scheme://user:password@host:port/path`, or ssh's `user@host:path`."""


@dataclass(frozen=True)
class Provenance:
    commit: str = ""
    remote: str = ""
    folder: str = ""
    dirty: bool = False
    shared_store: bool = False
    """The store lay outside that folder."""

    @classmethod
    def read(cls, tags: Mapping[str, str], prefix: str = "") -> Provenance:
        commit, remote, folder, dirty, shared = (tags.get(prefix + key, "") for key in asdict(cls()))
        return cls(commit, remote, folder, dirty == "true", shared == "true")

    def tags(self, prefix: str = "") -> dict[str, str]:
        return {prefix + key: "true" if value is True else value for key, value in asdict(self).items() if value}


@dataclass(frozen=True)
class Repository:
    root: Path
    remote: str = ""
    others: frozenset[str] = frozenset()
    """Its other addresses, such as a fork's upstream."""
    clones: tuple[Path, ...] = ()
    """Itself, and its remotes on this machine. There are none outside git."""
    whole: bool = False
    """It is in git, and not shallow."""
    holds_store: bool = False

    @classmethod
    def at(cls, folder: Path, database: Path | None) -> Repository:
        top = git.root(folder)
        root = top or folder
        inside = bool(database and database.resolve().is_relative_to(root.resolve()))
        if top is None:
            return cls(root, holds_store=inside)
        clones = [top, *(url for url in _remotes(top) if isinstance(url, Path) and url.is_dir())]
        addresses = frozenset(_digest(url) for clone in clones for url in [clone, *_remotes(clone)])
        whole = git.ask(top, "rev-parse", "--is-shallow-repository") == "false"
        return cls(top, remote(top), addresses, tuple(clones), whole, inside)

    @functools.cached_property
    def commits(self) -> set[str]:
        listed = (git.ask(clone, "rev-list", "--all", "--reflog") or "" for clone in self.clones)
        return {commit for text in listed for commit in text.split()}

    def owns(self, run: Provenance) -> bool:
        if run.remote and (run.remote == self.remote or run.remote in self.others):
            return True
        if run.remote and self.remote:  # a fork's, if this one has the very code that ran
            return not run.dirty and run.commit in self.commits
        if run.commit and run.commit in self.commits:
            return True
        same_folder, own_store = run.folder == str(self.root), self.holds_store and not run.shared_store
        # CI may check every repository out at one path, so that alone counts only where git cannot tell.
        return (same_folder and own_store) if run.commit and self.whole else (same_folder or own_store)


def remote(folder: Path) -> str:
    """A digest of the main remote's address, which is the same over ssh and https, and holds no credentials."""
    return next(map(_digest, _remotes(folder)), "")


def _remotes(folder: Path) -> list[str | Path]:
    """Each as `host/path`, or as a folder. `origin` comes first."""
    found: list[str | Path] = []
    for name in sorted((git.ask(folder, "remote") or "").split(), key=lambda name: name != "origin"):
        url = (git.ask(folder, "remote", "get-url", "--", name) or "").removeprefix("file://")
        parts = _URL.match(url)
        found.append(f"{parts[1] or parts[2]}/{parts[3].strip('/')}".lower() if parts else (folder / url).resolve())
    return found


def _digest(address: str | Path) -> str:
    return hashlib.sha256(os.fsencode(str(address).removesuffix(".git").rstrip("/"))).hexdigest()[:16]
