"""Stopping on request. A signal only leaves a note, so that no exception lands in the middle of a write."""

from __future__ import annotations

import os
import signal
from types import FrameType

from suite.errors import CannotJudgeError

_reasons: list[str] = []


class Interrupted(CannotJudgeError):
    """The run was asked to stop."""


def request(reason: str) -> None:
    _reasons.append(reason)


def reason() -> str | None:
    return _reasons[0] if _reasons else None


def check() -> None:
    if _reasons:
        raise Interrupted(_reasons[0])


def on_signals() -> None:
    """The first signal ends the run in order. A third ends it at once: the servers clean up after the controller."""

    def handle(number: int, frame: FrameType | None) -> None:
        if len(_reasons) > 1:
            os._exit(3)
        request(f"Stopped by {signal.Signals(number).name}.")

    for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup means it
            signal.signal(number, handle)
