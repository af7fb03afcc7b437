"""Where the suite keeps what it can make again."""

from __future__ import annotations

import os
from pathlib import Path


def folder(name: str) -> Path:
    """It may not exist, and may not be writable."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111 - never raises
    return Path(home, "paddle-regression-suite", name).absolute()
