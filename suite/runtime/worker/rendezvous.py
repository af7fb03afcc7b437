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


def connect_patiently(waiting: Callable[[], None]) -> None:
    """Hold a rank's first call for the store until rank 0 listens. Paddle makes an earlier one sleep for 3 s."""
    listens = False

    @Patches("start-up").around(paddle.base.core, "create_or_get_global_tcp_store")
    def _(connect: Any) -> Any:
        nonlocal listens
        if not listens:
            waiting()
        host, port = os.environ["PADDLE_MASTER"].rsplit(":", 1)
        while not listens:
            with contextlib.suppress(OSError), socket.create_connection((host, int(port)), 1):
                listens = True
            time.sleep(0.003)
        return connect()
