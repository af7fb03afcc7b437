"""What a folder holds, in a time that does not grow with the data sets in it."""

from __future__ import annotations

import itertools
import os
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Literal

MOST_IN_FOLDER, MOST_UNTRACKED = 5_000, 25_000
"""An untracked folder with more entries is not looked into, and none is once so many have been seen in all."""
NEVER_ENTERED = ".git", "__pycache__"
SIGNS = "pyvenv.cfg", "conda-meta", "sweeps/../verdict.json"
"""Of a Python environment, or of the `out` folder of an earlier run. Those are not entered either."""


@dataclass(frozen=True)
class Stat:
    kind: Literal["folder", "file", "link", "opaque"]
    """A link leads to another place in the tree. One that leads out of it counts as what it leads to."""
    size: int = 0
    modified: int = 0


Survey = dict[str, Stat]
"""By path from the top, each folder before what it holds."""


def with_folders(files: Collection[str]) -> set[str]:
    parents = {PurePath(file).parent for file in files}
    return {*files, *(str(folder) for parent in parents for folder in (parent, *parent.parents))}


def survey(root: Path, tracked: Collection[str], opaque: Collection[Path] = (), follow: bool = True) -> Survey:
    """`tracked` is what git tracks, with its folders. Without `follow`, every link is a link."""
    left = MOST_UNTRACKED

    def walk(folder: Path, prefix: str, counted: bool) -> Iterator[tuple[str, Stat]]:
        nonlocal left
        for base in sorted(os.listdir(folder)):  # noqa: PTH208
            name, path = prefix + base, folder / base
            entry = Stat("opaque") if path in opaque else _entry(path, root, follow)
            if entry.kind != "folder":
                yield name, entry
            elif counted or name in tracked:
                yield name, entry
                yield from walk(path, f"{name}/", counted)
            else:
                most = max(0, min(MOST_IN_FOLDER, left))
                inside = list(itertools.islice(walk(path, f"{name}/", True), most + 1))
                left -= len(inside)
                yield from [(name, entry), *inside] if len(inside) <= most else [(name, Stat("opaque"))]

    return dict(walk(root, "", False))


def _entry(path: Path, root: Path, follow: bool) -> Stat:
    try:
        if path.is_symlink():
            target = Path(os.path.realpath(path))
            if not follow or target.is_relative_to(root):
                return Stat("link")
            if path.parent.resolve().is_relative_to(target) or root.is_relative_to(target):
                return Stat("opaque")  # a loop
        if path.is_file():
            return Stat("file", (status := path.stat()).st_size, status.st_mtime_ns)
        plain = path.name not in NEVER_ENTERED and not any((path / sign).exists() for sign in SIGNS)
        return Stat("folder" if plain and path.is_dir() and os.access(path, os.R_OK | os.X_OK) else "opaque")
    except OSError:
        return Stat("opaque")


def changed(before: Survey, after: Survey) -> set[str]:
    """The files that were made, rewritten or removed."""
    unseen = tuple(f"{name}/" for each in (before, after) for name, entry in each.items() if entry.kind == "opaque")
    files = {name for each in (before, after) for name, entry in each.items() if entry.kind == "file"}
    return {name for name in files if before.get(name) != after.get(name) and not name.startswith(unseen)}
