"""The fork server: imports Paddle once, forks workers on request, and takes them with it when the controller goes."""

from __future__ import annotations

import contextlib
import gc
import json
import os
import shutil
import signal
import sys
import traceback
from pathlib import Path
from typing import NoReturn

from suite.devices.kinds import LOAD_VIRTUAL
from suite.devices.virtual import plugin
from suite.errors import UsageError
from suite.runtime.worker import listening, process, reaping
from suite.schema.record import Build
from suite.trace.channel import Address, Channel


def main() -> NoReturn:
    given = json.loads(sys.stdin.readline())
    if LOAD_VIRTUAL in given["variables"] and "paddle" in sys.modules:
        _restart_with_plugin(given)
    os.environ.update(given["variables"])
    scratch = reaping.fork_under_keeper()
    control = Channel.connect(Address(**given["address"]))
    control.expect_presence()
    try:
        build = _import_paddle()
    except Exception as error:
        control.send(error if isinstance(error, UsageError) else traceback.format_exc())
        os._exit(1)
    server = Requests(control)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    try:
        control.send((build, scratch, control.socket.getsockname()[0]))
        while True:
            request, *arguments = control.receive()
            control.send(getattr(server, request)(*arguments))
    finally:
        reaping.clean_up(scratch)
        os._exit(0)


def _restart_with_plugin(given: object) -> None:
    """The interpreter imported Paddle as it started, through `sitecustomize` say, and only an import loads devices."""
    with contextlib.suppress(UsageError):  # met again once there is a channel to report it on
        variables = plugin.environment()
        if os.environ.get("CUSTOM_DEVICE_ROOT") != variables["CUSTOM_DEVICE_ROOT"]:
            reader, writer = os.pipe()
            os.write(writer, f"{json.dumps(given)}\n".encode())
            os.dup2(reader, sys.stdin.fileno())
            os.execve(sys.executable, sys.orig_argv, os.environ | variables)


def _import_paddle() -> Build:
    gc.disable()  # an import makes little garbage, and collecting it takes a fifth of the time
    if os.environ.pop(LOAD_VIRTUAL, None):
        os.environ.update(plugin.environment())
    import numpy.random  # noqa: F401 - NumPy leaves it until its first use
    import paddle  # noqa: F401

    import suite.programs.strategies.data_parallel  # or each worker would import what strategies share
    import suite.runtime.worker.rehearsal  # noqa: F401
    from suite.devices import mkl, survey

    mkl.library()  # or each worker would load it
    listening.guard().enter_libraries()  # or each would search them
    gc.freeze()  # or each worker's first collection copies every page
    gc.enable()
    return survey.build()


class Requests:
    """What the controller can ask of the server: one method for each."""

    def __init__(self, control: Channel) -> None:
        self._control = control
        self.children: set[int] = set()

    def spawn(self, environment: dict[str, str], folder: str, arguments: list[str] | None) -> int:
        """Fork a worker, or with `arguments` start a new interpreter. Its temporary files go in `folder`."""
        Path(folder).mkdir(exist_ok=True)
        if pid := os.fork():
            self.children.add(pid)
            return pid
        try:
            os.setsid()
            reaping.die_with_parent()
            reaping.adopt_orphans()  # or they would be the server's, and end with another launch's workers
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            os.close(self._control.socket.fileno())
            os.environ.update(environment)
            os.chdir(folder)
            if arguments is not None:
                os.execv(sys.executable, [sys.executable, *arguments])
            process.main()
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)

    def ended(self, pids: list[int]) -> dict[int, int]:
        """The exit statuses of those that have ended, negative for a signal. They stay unreaped, so no id is reused."""
        results = {pid: os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) for pid in pids}
        return {pid: r.si_status * (1 if r.si_code == os.CLD_EXITED else -1) for pid, r in results.items() if r}

    def dump_stacks(self, pids: list[int]) -> None:
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGUSR1)

    def stop(self, pids: list[int]) -> None:
        """Kill workers with all that they started."""
        self.children.difference_update(pids)
        reaping.kill_children(spare=self.children)

    def read(self, path: Path) -> bytes:
        return path.read_bytes() if path.exists() else b""

    def remove(self, folder: str) -> None:
        shutil.rmtree(folder, ignore_errors=True)
