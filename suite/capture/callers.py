"""Who made a call that is tapped: a script or one of its libraries, or else Paddle, Python or the suite."""

from __future__ import annotations

import functools
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from types import FrameType

STANDARD = "<frozen", sysconfig.get_path("stdlib")
ON_BEHALF = "paddle.hapi.", "paddle.vision."
"""Parts of Paddle that take a script's data as it is, and make the tensors for it."""


@functools.cache
def _is_users(module: str, file: str) -> bool:
    if module.partition(".")[0] in ("suite", "paddle", "numpy"):
        return module.startswith(ON_BEHALF)
    return not file.startswith(STANDARD) or "-packages" in file


def _module(frame: FrameType) -> str:
    return frame.f_globals.get("__name__") or ""


def is_users(frame: FrameType) -> bool:
    return _is_users(_module(frame), frame.f_code.co_filename)


def is_users_class(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return bool(file) and _is_users(kind.__module__, file)


def _outwards() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


def stack() -> Iterator[FrameType]:
    """The user's frames, the nearest first."""
    return filter(is_users, _outwards())


def nearest(*through: str) -> FrameType | None:
    """The first frame that lies outside the suite and these packages, if it is the user's."""
    frame = next((each for each in _outwards() if _module(each).partition(".")[0] not in ("suite", *through)), None)
    return frame if frame and is_users(frame) else None


def place(frame: FrameType, line: int | None = None) -> str:
    return f"{Path(frame.f_code.co_filename).name}:{line or frame.f_lineno}"
