"""A worker's move into its sandbox."""

from __future__ import annotations

import contextlib
import importlib
import os
import re
import shlex
import sys
from dataclasses import replace
from importlib.machinery import PathFinder
from pathlib import Path
from typing import TYPE_CHECKING, Any

from suite.runtime.sandbox import children, landlock, libraries, mounts, trackers
from suite.runtime.sandbox.calls import Diversion
from suite.runtime.sandbox.files import Files, Use, make_way, stand_in
from suite.runtime.sandbox.sandbox import Sandbox

if TYPE_CHECKING:  # every interpreter that a script starts imports this module
    from suite.schema.case import Case

CACHE_VARIABLES = (
    "XDG_CACHE_HOME HF_HOME HF_HUB_CACHE HF_DATASETS_CACHE MODELSCOPE_CACHE TORCH_HOME PPNLP_HOME "
    "PADDLE_PDX_CACHE_HOME PADDLE_EXTENSION_DIR CUDA_CACHE_PATH"
)
TOOLKITS = "paddleclas paddleformers paddlehub paddlemix paddlenlp paddleocr paddleseg paddlespeech paddlex"
"""Each downloads to a hidden folder of its name in the user's home."""


def enter(sandbox: Sandbox | None, scratch: str) -> Path | None:
    """Return where the top of the repository now is, or None if the worker stays where it would have been.

    `scratch` is a folder of the suite's own, in which writes are real.
    """
    if sandbox is None:
        return None
    scratch, shared = os.path.realpath(scratch), sandbox.tree.is_dir()
    if shared:
        sandbox.log("entered")
    elif sandbox.in_place:
        return None
    else:  # this node lacks the controller's TMPDIR, so the repository is copied on write like any other folder
        sandbox = replace(sandbox, folder=Path(scratch, f"sandbox-{sandbox.folder.name}"))
        make_way(sandbox)
    sandbox.aside.mkdir(exist_ok=True)
    files, mounted = Files(sandbox, scratch, _caches()), False
    if not sandbox.in_place:
        _keep_interpreter(files)
        mounted = shared and mounts.enter(sandbox)
        repository = [sandbox.home, sandbox.origin] if mounted else []
        landlock.confine([sandbox.folder, scratch, "/dev", "/proc", *files.caches, *repository])
    children.wrap_tools(files)
    _divert(files)
    return None if not shared else sandbox.home if mounted or sandbox.in_place else sandbox.root


def follow_parent() -> None:
    """Of an interpreter that a worker has started."""
    _divert(children.inherited())


def _divert(files: Files) -> None:
    sys.dont_write_bytecode = True
    diversion = Diversion(files)
    diversion.install()
    children.take_along(diversion)
    libraries.when_imported(
        libraries.patches(diversion) | ({} if files.sandbox.in_place else trackers.cut_off(files.sandbox))
    )
    importlib.invalidate_caches()


def _caches() -> list[str]:
    home = Path(os.path.expanduser("~"))  # noqa: PTH111 - never raises
    named = [Path(value) for name in CACHE_VARIABLES.split() if (value := os.environ.get(name, "")).startswith("/")]
    for folder in [*named, *(home / f".{name}" for name in TOOLKITS.split() if PathFinder.find_spec(name))]:
        with contextlib.suppress(OSError):  # as the library would, which then could not
            folder.mkdir(parents=True, exist_ok=True)
    usual = [home / f".{name}" for name in ("cache", "nv", *TOOLKITS.split())]
    return [str(folder.resolve()) for folder in [*named, *usual] if os.path.isdir(folder)]  # noqa: PTH112 - likewise


def _keep_interpreter(files: Files) -> None:
    """An environment that lies in the working tree, and that git does not ignore, is in no other version's sandbox."""
    sandbox = files.sandbox
    for place in map(Path, [sys.base_prefix, sys.prefix, *sys.path]):
        if place.is_relative_to(sandbox.home) and place.exists() and not files.find(str(place)).mode:
            link = Path(files.claim(str(place), Use.ADD))
            link.parent.mkdir(parents=True, exist_ok=True)
            with contextlib.suppress(FileExistsError):  # another rank came first
                stand_in(link, sandbox.origin / place.relative_to(sandbox.home))


def moved(case: Case, root: Path | None) -> Case:
    """The case with its repository at `root`, and the model's absolute paths into the repository with it."""
    tree = case.tree
    home, root = tree.top, root or Path(tree.root)
    workdir = tree.workdir_in(root)
    if root == home:
        return replace(case, tree=replace(tree, workdir=str(workdir), root=str(root), home=None))
    options = {key: _moved(_split(key, value), home, root) for key, value in case.model.options.items()}
    tree = replace(tree, workdir=str(workdir), root=str(root), home=str(home))
    return replace(case, tree=tree, model=replace(case.model, options=options))


def _split(key: str, value: Any) -> Any:
    """A script's arguments may be one line, in which a path may be quoted."""
    with contextlib.suppress(ValueError):
        if key.rpartition("_")[2] == "args" and isinstance(value, str) and "/" in value:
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
