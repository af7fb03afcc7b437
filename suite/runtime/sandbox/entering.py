"""A worker's move into its sandbox."""

from __future__ import annotations

import contextlib
import importlib
import re
import shlex
from dataclasses import replace
from pathlib import Path
from typing import Any

from suite.runtime.sandbox import mounts
from suite.runtime.sandbox.sandbox import Sandbox
from suite.runtime.sandbox.watch import WriteHook
from suite.schema.case import Case


def enter(sandbox: Sandbox | None) -> Path | None:
    """Return where the top of the repository now is, or None if the worker stays where it would have been."""
    if sandbox is None or not sandbox.root.is_dir():  # on a node that does not share the controller's TMPDIR
        return None
    sandbox.log("entered")
    mounted = not sandbox.in_place and mounts.enter(sandbox)
    importlib.invalidate_caches()
    WriteHook(sandbox, mounted).install()
    return sandbox.home if mounted or sandbox.in_place else sandbox.root


def moved(case: Case, root: Path | None) -> Case:
    """The case with its repository at `root`, and the model's absolute paths into the repository with it."""
    tree = case.tree
    home, root = Path(tree.home or tree.root), root or Path(tree.root)
    workdir = root / Path(tree.workdir).relative_to(tree.root)
    if root == home:
        return replace(case, tree=replace(tree, workdir=str(workdir), root=str(root), home=None))
    options = {key: _moved(_split(key, value), home, root) for key, value in case.model.options.items()}
    tree = replace(tree, workdir=str(workdir), root=str(root), home=str(home))
    return replace(case, tree=tree, model=replace(case.model, options=options))


def _split(key: str, value: Any) -> Any:
    """A script's arguments may be one line, in which a path may be quoted."""
    with contextlib.suppress(ValueError):
        if key in ("args", "reference_args", "resume_args") and isinstance(value, str) and "/" in value:
            return shlex.split(value)
    return value


def _moved(value: Any, home: Path, root: Path) -> Any:
    if isinstance(value, dict):
        return {key: _moved(each, home, root) for key, each in value.items()}
    if isinstance(value, list):
        return [_moved(each, home, root) for each in value]
    if not isinstance(value, str):
        return value
    # A path starts a word, or follows a separator, as in --data=/a or /a,/b. It may reach home through a link.
    for start in reversed([found.start() for found in re.finditer(r"(?<![^\s=,:'\"\[])[/~]", value)]):
        ends = (start + found.start() for found in re.finditer(r"[/\s,:'\"\]]|$", value[start:]) if found.start())
        end = next((end for end in ends if _is(value[start:end], home)), None)
        if end is not None and value[end : end + 4] not in ("/..", "/../"):
            value = f"{value[:start]}{root}{value[end:]}"
    return value


def _is(path: str, home: Path) -> bool:
    try:
        return Path(path).expanduser().samefile(home)
    except (OSError, RuntimeError, ValueError):
        return False
