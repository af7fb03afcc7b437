"""The controller's handles on fork servers: one for each interpreter, environment and node."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import queue
import re
import shlex
import subprocess
import sys
import threading
import time
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from suite.devices.kinds import LOAD_VIRTUAL, VIRTUAL, virtual_machine
from suite.errors import CannotJudgeError, UsageError
from suite.runtime.launch import interrupt
from suite.runtime.launch.worker import Log
from suite.schema.case import Case
from suite.schema.record import Build
from suite.trace.channel import Channel, Listener

BOOT = Path(__file__).parents[1] / "worker" / "boot.py"
LOOPBACK = "127.0.0.1"
IMPORT_SECONDS = 300
ANSWER_SECONDS = 120
"""For a server whose machine still acknowledges packets, but no longer runs it."""
SSH_FAILED = 255
RANK_VARIABLES = re.compile(
    r"PADDLE_(TRAINERS?_|CURRENT_ENDPOINT|MASTER|RANK|LOCAL_|GLOBAL_|NNODES|NPROC_PER_NODE|DEVICES|IPS)"
    r"|PADDLE_(RUN_MODE|SERVERS?_|ELASTIC_|MAX_RESTART|LOG_DIR|START_PORT|SORT_IP|GLOO_PORT|WITH_GLOO)"
    r"|PADDLE_AUTO_(PARALLEL_CONFIG|CLUSTER)|POD_IP$|DISTRIBUTED_TRAINER_ENDPOINTS"
)
"""A cluster or a wrapper sets these for its own launch. They would beat the flags that ours is given."""
PACKAGES = {"libgomp.so.1": "libgomp1", "libGL.so.1": "libgl1", "libstdc++.so.6": "libstdc++6"}


class Server:
    """Starts at once and imports Paddle in the background; the first request waits for that."""

    def __init__(self, python: str, variables: dict[str, str], host: str, prefix: str) -> None:
        self.name = f"{prefix} {python}".strip()
        self.log = Log()
        self._prefix, self._lost = prefix, ""
        self._asking = threading.Lock()
        self._calls: queue.Queue[Any] = queue.Queue()
        self._channel: Channel | None = None
        self._listener = Listener(host, lambda channel: self._calls.put((channel, channel.receive())))
        boot = [python, str(BOOT), "server"]
        command = [*shlex.split(prefix), "sh"] if prefix else boot
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        try:
            self._process = subprocess.Popen(command, env=inherited() | variables, start_new_session=True, **pipes)
        except OSError as error:
            raise UsageError(f"{self.name} cannot be run: {error.strerror}.") from None
        threading.Thread(target=self.log.drain, args=[self._process.stdout], daemon=True).start()
        assert self._process.stdin
        # On standard input, where other users cannot read the token, and which ssh passes on.
        given = json.dumps({"address": asdict(self._listener.address), "variables": variables})
        if prefix:  # ssh splits its arguments again and other prefixes do not, so no quoting of them suits all
            given = f"exec {shlex.join(boot)} <<'END'\n{given}\nEND"
        with contextlib.suppress(BrokenPipeError), self._process.stdin as stdin:
            stdin.write(os.fsencode(f"{given}\n"))

    @functools.cached_property
    def _greeting(self) -> tuple[Build, str, str]:
        deadline = time.monotonic() + IMPORT_SECONDS
        while time.monotonic() < deadline and not self._lost:
            interrupt.check()
            ended = self._process.poll() is not None
            with contextlib.suppress(queue.Empty):
                self._channel, greeting = self._calls.get(timeout=0.2)
                self._listener.close()
                self._channel.expect_presence()
                self._channel.socket.settimeout(ANSWER_SECONDS)
                if isinstance(greeting, UsageError):
                    raise greeting
                if isinstance(greeting, str):
                    raise UsageError(self._cannot_import(greeting))
                return greeting
            if ended and self._prefix and self._process.returncode == SSH_FAILED:
                raise self._lose("cannot be reached")
            if ended:
                raise UsageError(self._cannot_import(self.log.text()))
        raise self._lose(f"did not import Paddle within {IMPORT_SECONDS} s")

    def _lose(self, how: str) -> CannotJudgeError:
        who = f"The node at `{self._prefix}`" if self._prefix else f"The fork server under {self.name}"
        self._lost = self._lost or f"{who} {how}. {self.log.last(3)}".strip()
        return CannotJudgeError(self._lost)

    def _cannot_import(self, output: str) -> str:
        if library := re.search(r"(lib[\w+.-]+\.so[\d.]*): cannot open shared object", output):
            package = PACKAGES.get(library[1])
            remedy = f"sudo apt-get install {package}" if package else "the package that `apt-file search` names"
            return f"Paddle needs the system library {library[1]}. Install it with: {remedy}"
        if "No module named 'paddle'" in output:
            return f"{self.name} has no Paddle. Install it with: {self.name} -m pip install paddlepaddle"
        last = (output.strip().splitlines() or [f"it exited with status {self._process.poll()}"])[-1]
        return f"{self.name} cannot import Paddle: {last}"

    @property
    def build(self) -> Build:
        return self._greeting[0]

    @property
    def scratch(self) -> str:
        return self._greeting[1]

    @property
    def host(self) -> str:
        """The node's own address on the way to the controller."""
        return self._greeting[2]

    @property
    def alive(self) -> bool:
        return not self._lost and self._process.poll() is None

    def ask(self, request: str, *arguments: Any) -> Any:
        if self._lost:
            raise CannotJudgeError(self._lost)
        assert self._greeting and self._channel
        try:
            with self._asking:
                self._channel.send((request, *arguments))
                return self._channel.receive()
        except EOFError:
            raise self._lose("died or was cut off" if self._prefix else "died") from None

    def close(self) -> None:
        self._listener.close()
        if self._channel:
            self._channel.close()
        if self._lost or not self._channel:
            self._process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(10)
        self._process.kill()


def inherited() -> dict[str, str]:
    environment = {name: value for name, value in os.environ.items() if not RANK_VARIABLES.match(name)}
    if "PYTHONPATH" in environment:  # workers change directory
        entries = environment["PYTHONPATH"].split(os.pathsep)
        environment["PYTHONPATH"] = os.pathsep.join(str(Path(entry).absolute()) for entry in entries)
    return environment


def confined(case: Case) -> Case:
    """One node needs no network, whatever address the project names for its cases of several."""
    return (
        case if case.launcher.nodes else replace(case, launcher=replace(case.launcher, host=LOOPBACK, interface=None))
    )


class Servers:
    def __init__(self) -> None:
        self._started: dict[tuple[Any, ...], Server] = {}
        self._changing = threading.Lock()

    def local(self, case: Case) -> Server:
        return self._get(case, "")

    def nodes(self, case: Case) -> list[Server]:
        return [self._get(case, prefix) for prefix in ["", *case.launcher.nodes]]

    def _get(self, case: Case, prefix: str) -> Server:
        variables = case.environment | ({LOAD_VIRTUAL: "1"} | virtual_machine() if case.device == VIRTUAL else {})
        return self._start(case.python or sys.executable, variables, confined(case).launcher.host, prefix)

    def _start(self, python: str, variables: dict[str, str], host: str, prefix: str) -> Server:
        # More threads than one would make sums depend on the machine's core count.
        defaults = {"OMP_NUM_THREADS": "1", "PYTHONHASHSEED": "0"}  # a set of strings then keeps its order
        variables = {name: os.environ.get(name, value) for name, value in defaults.items()} | variables
        key = python, tuple(sorted(variables.items())), host, prefix
        with self._changing:
            if key not in self._started:
                self._started[key] = Server(python, variables, host, prefix)
            return self._started[key]

    def start_usual(self) -> None:
        """The one that most cases need, before any is composed: Paddle's import is a command's longest wait."""
        self._start(sys.executable, {}, LOOPBACK, "")

    def keep_only(self, cases: list[Case]) -> None:
        needed = [self.local(case) for case in cases]
        for key in [key for key, server in self._started.items() if server not in needed]:
            self._started.pop(key).close()

    def forget_dead(self) -> None:
        with self._changing:
            for key in [key for key, server in self._started.items() if not server.alive]:
                self._started.pop(key).close()

    def close(self) -> None:
        for server in self._started.values():
            server.close()
