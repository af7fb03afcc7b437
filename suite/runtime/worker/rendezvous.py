"""The store through which ranks find each other."""

from __future__ import annotations

import contextlib
import os
import socket
import time
from collections.abc import Callable
from typing import Any

import paddle

from suite.patches import Patches
from suite.trace.channel import send_at_once


def hasten(hosts: bool, waiting: Callable[[], None]) -> None:
    """Hold a rank's first call for the store until rank 0 listens. Paddle makes an earlier one sleep for 3 s."""
    connected = False

    @Patches("start-up").around(paddle.base.core, "create_or_get_global_tcp_store")
    def _(connect: Any) -> Any:
        nonlocal connected
        if connected:
            return connect()
        host, port = os.environ["PADDLE_MASTER"].rsplit(":", 1)
        if not hosts:
            waiting()
            while not _listens(host, int(port)):
                time.sleep(0.003)
        store, connected = connect(), True
        send_at_once(int(port))
        return store


def _listens(host: str, port: int) -> bool:
    with contextlib.suppress(OSError), socket.create_connection((host, port), 1):
        return True
    return False
