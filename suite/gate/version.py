"""One version of a case, inspected and ready to launch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from suite.data import pools
from suite.errors import UnsupportedError, UsageError
from suite.gate import devices
from suite.runtime.launch import interrupt
from suite.runtime.launch.launch import Launch, Listen
from suite.runtime.launch.servers import Servers
from suite.runtime.sandbox.keeper import Sandboxes
from suite.schema.case import Case
from suite.schema.messages import Inspected, Mode, Role, Task
from suite.schema.record import Build, Failure


@dataclass(frozen=True)
class Version:
    case: Case
    build: Build
    inspected: Inspected
    settings: dict[str, Any]
    failure: Failure | None = None
    """The model's own code failed while it was inspected."""
    caches: bool = False
    """That code wrote files."""
    unfolded: bool = False
    """Its launches also give the digests that a baseline in format 1 or 2 has."""

    @property
    def hardware(self) -> str:
        return self.build.hardware(self.case.device)

    def task(self, mode: Mode) -> Task:
        pool = pools.pool(self.case, self.inspected.input_shape)
        task = Task(self.case, self.inspected.setup, pool, mode, caches=self.caches, unfolded=self.unfolded)
        return replace(task, spreads_updates=self.inspected.workload and self.case.nodes > 1)


@dataclass(frozen=True)
class Machine:
    """The servers, and the devices that a job has claimed."""

    servers: Servers
    devices: Sequence[str] = ()
    sandboxes: Sandboxes | None = None

    def launch(self, task: Task, roles: Sequence[Role], listen: Listen) -> Launch:
        return Launch(self.servers.nodes(task.case), task, roles, listen, self.devices, self.sandboxes)


def inspect(case: Case, servers: Servers, sandboxes: Sandboxes | None = None) -> Version:
    """Settle the device, read the data, and ask Paddle whether the case can run. Bad input is refused here."""
    source = pools.source(case.data)
    case = devices.settled(case, servers.local(case).build)
    build = [server.build for server in servers.nodes(case)][0]  # noqa: RUF015 - every node must import Paddle
    devices.try_once(case, servers)
    answers: list[Inspected] = []
    machine = Machine(servers, build.devices(case.device)[:1], sandboxes)
    with machine.launch(Task(case), ["inspector"], lambda worker, answer: answers.append(answer)) as launch:
        launch.run()
    interrupt.check()
    inspected = answers[0] if answers else Inspected()
    if launch.failure and launch.failure.kind == "unsupported":
        inspected, launch.failure = Inspected(unsupported=launch.failure.message), None
    if inspected.refused:
        raise UsageError(inspected.refused)
    try:
        pools.pool(case, inspected.input_shape)
    except UnsupportedError as error:
        inspected = replace(inspected, unsupported=str(error))
    settings = case.numerics() | ({"data.digest": source.digest} if source else {})
    return Version(case, build, inspected, settings, launch.failure, bool(sandboxes and sandboxes.last_wrote))
