"""The files that earlier runs made in a working tree, and that nobody has touched since."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterable
from pathlib import Path

from suite import cache
from suite.schema.case import fingerprint

MOST = 10_000


def _list(home: Path) -> Path:
    return cache.folder("written") / f"{fingerprint(str(home))}.json"


def _stamp(path: Path) -> list[int] | None:
    with contextlib.suppress(OSError):
        status = path.lstat()
        return [status.st_ino] if path.is_dir() else [status.st_size, status.st_mtime_ns]
    return None


def find(home: Path) -> set[str]:
    """With the folders that were made for them."""
    with contextlib.suppress(OSError, ValueError, AttributeError):
        return {name for name, stamp in json.loads(_list(home).read_bytes()).items() if _stamp(home / name) == stamp}
    return set()


def remember(home: Path, names: Iterable[str]) -> None:
    stamps = {name: stamp for name in sorted(names)[:MOST] if (stamp := _stamp(home / name))}
    with contextlib.suppress(OSError):  # a cache that cannot be written costs a hint, and no verdict
        if stamps:
            _list(home).parent.mkdir(parents=True, exist_ok=True)
            _list(home).write_text(json.dumps(stamps))
        else:
            _list(home).unlink()
