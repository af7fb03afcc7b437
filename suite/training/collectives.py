"""Collectives that a model calls itself."""

from __future__ import annotations

import contextlib
import functools
import os
import socket
import sys
import time
from collections.abc import Callable
from typing import Any

import paddle.distributed as dist

NAMES = "all_reduce", "all_gather", "all_gather_object", "broadcast", "reduce", "reduce_scatter", "alltoall"


def watch(report: Callable[[str], None]) -> None:
    """Report each collective that is called, directly and not by Paddle or a shim, within `Problem.loss`."""

    def watched(original: Callable[..., Any], name: str) -> Callable[..., Any]:
        @functools.wraps(original)
        def call(*arguments: Any, **options: Any) -> Any:
            caller = sys._getframe(1)
            if _inside_loss(caller) and not caller.f_globals["__name__"].startswith(("paddle.", "suite.compat.")):
                report(f"{name} at {caller.f_code.co_filename.rpartition('/')[2]}:{caller.f_lineno}")
            return original(*arguments, **options)

        return call

    for name in NAMES:
        setattr(dist, name, watched(getattr(dist, name), name))


def _inside_loss(frame: Any) -> bool:
    while frame and not (frame.f_code.co_name == "loss" and frame.f_globals["__name__"].startswith("suite.")):
        frame = frame.f_back
    return frame is not None


def alone() -> None:
    """Give them their meaning in a world of one, for processes that have no group."""
    for name in "all_reduce", "broadcast", "reduce", "barrier":
        setattr(dist, name, lambda *arguments, **options: None)
    dist.all_gather = dist.all_gather_object = lambda gathered, value, *arguments, **options: gathered.append(value)


def wait_for_store() -> None:
    """A rank that calls before rank 0 listens is made to sleep 3 s by Paddle."""
    host, port = os.environ["PADDLE_MASTER"].rsplit(":", 1)
    while True:
        with contextlib.suppress(OSError), socket.create_connection((host, int(port)), 1):
            return
        time.sleep(0.003)
