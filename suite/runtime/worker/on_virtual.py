"""Starts a plain Paddle program on the virtual device, which every interpreter that it starts in turn has too."""

from __future__ import annotations

import importlib
import os
import signal
import socket
import sys
from types import ModuleType
from typing import Any, NoReturn

from suite.devices import kinds
from suite.devices.virtual import plugin
from suite.errors import UsageError
from suite.patches import Patches
from suite.runtime.sandbox import children, libraries
from suite.runtime.worker import listening

LOOPBACK = "127.0.0.1"


def main() -> NoReturn:
    _, _, ranks, *program = sys.argv
    try:
        variables = plugin.environment() | kinds.variables(kinds.VIRTUAL) | kinds.virtual_machine()
    except (UsageError, ModuleNotFoundError) as error:
        print(f"suite: {error}", file=sys.stderr)
        sys.exit(2)
    path = os.pathsep.join(filter(None, [str(children.STARTUP), os.environ.get("PYTHONPATH")]))
    # Without POD_IP, a launcher that the program starts would take its address from the host name.
    variables |= {"SUITE_ON_VIRTUAL": "1", "PYTHONPATH": path, "POD_IP": LOOPBACK}
    for ignored in signal.SIGPIPE, signal.SIGXFSZ:  # by this interpreter, and a new program would inherit that
        signal.signal(ignored, signal.SIG_DFL)
    os.execve(sys.executable, [sys.executable, *_launched(int(ranks), program)], os.environ | variables)


def _launched(ranks: int, program: list[str]) -> list[str]:
    if not ranks:
        return program
    with socket.create_server((LOOPBACK, 0)) as probe:
        master = f"{LOOPBACK}:{probe.getsockname()[1]}"
    devices = ",".join(map(str, range(ranks)))
    # The launcher takes no module, and runs as a program of its own whatever does not end in .py.
    return ["-m", "paddle.distributed.launch", "--master", master, "--devices", devices, sys.executable, "-u", *program]


def follow() -> None:
    """In each interpreter, as it starts. One that never imports Paddle pays nothing."""
    libraries.when_imported({"paddle": _supply})


def _supply(paddle: ModuleType) -> None:
    listening.confine(LOOPBACK)
    if paddle.device.get_available_custom_device():  # unless the program has hidden it from its child
        importlib.import_module("suite.devices.virtual.like_gpu").supply()
        importlib.import_module("suite.shims").apply(["gpu_names"])
        _take_names_for_cuda(paddle)


def _take_names_for_cuda(paddle: ModuleType) -> None:
    """Paddle's own tests name the backend, and the place."""
    patches = Patches("names for CUDA")

    class CUDAPlace:
        def __new__(cls, number: int) -> Any:
            return paddle.CustomPlace(kinds.VIRTUAL, number)

    patches.set(paddle, "CUDAPlace", CUDAPlace)

    @patches.before(paddle.distributed, "init_parallel_env")
    def _() -> None:
        if os.environ.get("PADDLE_DISTRI_BACKEND") == kinds.backend("gpu"):
            os.environ.update(kinds.variables(kinds.VIRTUAL))
