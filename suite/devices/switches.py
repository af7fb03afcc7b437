"""What the virtual device copies from a GPU only when asked: a GPU need not do it, or it would move baselines."""

from __future__ import annotations

import os

from suite.errors import UsageError

VARIABLE = "VIRTUAL_LIKE_GPU"
"""Holds `all`, or some of the names with commas between them. The plug-in reads it too."""
NAMES = "adamw", "atomics", "attention", "cudnn"


def is_on(name: str) -> bool:
    asked = set(filter(None, os.environ.get(VARIABLE, "").split(",")))
    if unknown := asked - {"all", *NAMES}:
        raise UsageError(f"{VARIABLE} names {min(unknown)!r}, which is not one of all, {', '.join(NAMES)}.")
    return not asked.isdisjoint({"all", name})
