"""Where one version of the code under test keeps its config and models."""

from __future__ import annotations

import importlib.util
import re
from dataclasses import replace
from pathlib import Path

from suite.schema.case import Tree
from suite.vcs import git, repository

DISTRIBUTION = "paddle-regression-suite"
USER_CONFIG = "suite_conf"
"""A user's own groups and matrices. Not `conf`, which their own Hydra application may have."""


def working(workdir: Path) -> Tree:
    root = git.root(workdir)
    described = describe(workdir, root or workdir, git.commit(workdir), git.dirty(workdir))
    return replace(described, remote=repository.remote(root) if root else "")


def describe(workdir: Path, root: Path, commit: str | None, dirty: bool) -> Tree:
    """In a checkout of the suite itself, the built-in config and models are under test, so they come from there."""
    own = _is_suite(root)
    conf, models = (root / name if own else _installed(name) for name in ("conf", "models"))
    return Tree(str(workdir), str(root), str(conf), str(models), commit, dirty)


def _is_suite(root: Path) -> bool:
    project = root / "pyproject.toml"
    if not (project.is_file() and (root / "conf" / "config.yaml").exists()):
        return False
    return bool(re.search(rf"""^name\s*=\s*["']{DISTRIBUTION}["']""".encode(), project.read_bytes(), re.MULTILINE))


def _installed(name: str) -> Path:
    spec = importlib.util.find_spec(f"suite.{name}")
    assert spec and spec.origin
    return Path(spec.origin).parent
