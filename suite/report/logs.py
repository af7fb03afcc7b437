"""The part of a rank's log that a report quotes."""

from __future__ import annotations

import re

_TRACEBACK = re.compile(
    r"(?P<chained>(?:another exception occurred|following exception):\n\n)?^Traceback \(most recent call last\):", re.M
)
_START_UP = re.compile(r"^(?:FLAGS\(name=|=+( Modified FLAGS detected =+)?$|I\d{4} [\d:.]+ +\d+ \S+\] ).*\n?", re.M)


def trimmed(log: str) -> str:
    """From the traceback that ended the rank, if there is one, and never with Paddle's start-up lines."""
    starts = [found.start() for found in _TRACEBACK.finditer(log) if not found["chained"]]
    return (log[starts[-1] :] if starts else _START_UP.sub("", log) or log).rstrip()
