"""An earlier run's reports go before anything can fail, so that CI never publishes them as this run's."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Iterable
from pathlib import Path

SIGNS_OF_A_RUN = "verdict.json", "sweeps"
"""Without one, a `report.md` is somebody else's, and bad input must not cost it."""


def clear_typed(arguments: list[str]) -> None:
    """From the bare words, since they may not parse. Of several `out`, the last holds."""
    joined = [f"out={word}" if flag == "--out" else word for flag, word in itertools.pairwise(["", *arguments])]
    named = [word.partition("=")[2].strip("'\"") for word in joined if word.lstrip("+-").startswith("out=")]
    clear(os.path.expanduser(name) for name in named[-1:])  # noqa: PTH111 - pathlib's raises for an unknown user


def clear(folders: Iterable[str | None]) -> None:
    for folder in map(Path, filter(None, folders)):
        with contextlib.suppress(OSError):  # a folder that cannot be written to is refused later, by name
            if any((folder / name).exists() for name in SIGNS_OF_A_RUN):
                from suite.report import writing  # slow to import

                writing.clear(folder)
