"""Collectives that a model calls itself, and the store through which ranks find each other."""

from __future__ import annotations

import contextlib
import functools
import os
import socket
import sys
import time
from collections.abc import Callable
from typing import Any

import paddle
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


def connect_patiently(waiting: Callable[[], None]) -> None:
    """Hold a rank's first call for the store until rank 0 listens. Paddle makes an earlier one sleep for 3 s."""
    core = paddle.base.core
    connect = core.create_or_get_global_tcp_store

    def when_it_listens() -> Any:
        core.create_or_get_global_tcp_store = connect
        waiting()
        host, port = os.environ["PADDLE_MASTER"].rsplit(":", 1)
        while True:
            with contextlib.suppress(OSError), socket.create_connection((host, int(port)), 1):
                break
            time.sleep(0.003)
        return connect()

    core.create_or_get_global_tcp_store = when_it_listens
