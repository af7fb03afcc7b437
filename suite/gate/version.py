"""One version of a case, inspected and ready to launch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, TypeVar

from suite.data import pools
from suite.errors import UnsupportedError, UsageError
from suite.gate import crowding, devices
from suite.runtime.launch import interrupt
from suite.runtime.launch.launch import Launch, Listen
from suite.runtime.launch.servers import Servers
from suite.runtime.launch.worker import Worker
from suite.runtime.sandbox.keeper import Sandboxes
from suite.schema.case import Case
from suite.schema.messages import Inspected, Mode, Role, Task, Tick, Turn
from suite.schema.record import Build, Failure, Step

ATTEMPTS = 3
L = TypeVar("L", bound=Listen)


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
    fallback: str = ""
    """Why `auto` is the CPU, though there are GPUs."""
    whole: Case | None = None
    """The case before it was cut short. Its length settles which samples are drawn."""

    def first(self, steps: int) -> Version:
        return replace(self, case=self.case.first(steps), whole=self.whole or self.case)

    def with_setup(self, **changes: Any) -> Version:
        return replace(self, inspected=replace(self.inspected, setup=replace(self.inspected.setup, **changes)))

    @property
    def hardware(self) -> str:
        return self.build.hardware(self.case.device)

    def task(self, mode: Mode) -> Task:
        pool = pools.pool(self.whole or self.case, self.inspected.input_shape)
        task = Task(self.case, self.inspected.setup, pool, mode, caches=self.caches)
        return replace(task, spreads_updates=self.inspected.workload and self.case.nodes > 1)


class Onlooker(Protocol):
    """Shows a job's progress."""

    def launched(self, case: Case, purpose: str) -> None: ...
    def stepped(self, step: int) -> None: ...


@dataclass(frozen=True)
class Machine:
    """Where a job's launches run: the servers, the devices that it has claimed, and its sandboxes."""

    servers: Servers
    devices: Sequence[str] = ()
    sandboxes: Sandboxes | None = None
    log: Callable[[str, str], None] = lambda name, text: None
    onlooker: Onlooker | None = None
    purpose: str = ""
    prefix: str | None = None
    thrift: crowding.Thrift = field(default_factory=crowding.Thrift)
    on_trained: Callable[[], None] = lambda: None
    """Called when a launch's ranks have all finished. Its reference may have not."""

    def doing(self, purpose: str, logs: str | None = None) -> Machine:
        """For one stage. The workers' logs are kept only if `logs` gives a prefix for their names."""
        return replace(self, purpose=purpose, prefix=logs)

    def save_log(self, name: str, text: str) -> None:
        self.log(f"{self.prefix or ''}{name}", text)

    def launch(self, task: Task, roles: Sequence[Role], listen: Listen) -> Launch:
        def shown(worker: Worker, message: Any) -> None:
            listen(worker, message)
            if self.onlooker and isinstance(message, Step | Tick) and worker.rank == 0:
                self.onlooker.stepped(message.step)

        if self.onlooker:
            self.onlooker.launched(task.case, self.purpose)
        task = self.thrift.applied(task)
        return Launch(self.servers.nodes(task.case), task, roles, shown, self.devices, self.sandboxes)

    def run(
        self,
        task: Task,
        roles: Sequence[Role],
        listener: Callable[[], L],
        until: Callable[[L], bool] = lambda heard: False,
        checkpoints: dict[int, bytes] | None = None,
    ) -> tuple[Launch, L]:
        """A port that another program took first says nothing about the case, and nor does a crowded device."""
        ports = 0
        while ports < ATTEMPTS:
            with self.launch(task, roles, heard := listener()) as launch:
                launch.checkpoints, launch.on_trained = checkpoints or {}, self.on_trained
                launch.run(until=lambda: until(heard) or self.thrift.can_tighten(launch))
                launch.is_void = self.thrift.tighten(launch)
            ports += launch.port_was_taken
            if not (launch.port_was_taken or launch.is_void):
                break
        else:
            launch.failure = Failure("crashed", "launcher", None, "no free port could be had")
        if crowding.is_in_doubt(launch) and self._fits(crowding.unwatched(task)):
            launch.failure = crowding.excused(launch)
        for name, worker in launch.everyone.items() if self.prefix is not None else ():
            self.save_log(name if launch.ranks or name in launch.workers else f"{roles[0]}-{name}", worker.log.text())
        return launch, heard

    def _fits(self, task: Task) -> bool:
        def let_step(worker: Worker, message: Any) -> None:
            if isinstance(message, Turn):
                launch.send(worker, message)

        with self.doing("checking that it fits by itself").launch(task, ["rank"], let_step) as launch:
            launch.run()
        return not launch.crowded


def inspect(case: Case, servers: Servers, sandboxes: Sandboxes | None = None, claimed: Sequence[str] = ()) -> Version:
    """Settle the device, read the data, and ask Paddle whether the case can run. Bad input is refused here."""
    source = pools.source(case.data)
    fallback = devices.fallback(case, servers.local(case).build)
    case = devices.settled(case, servers.local(case).build)
    build = [server.build for server in servers.nodes(case)][0]  # noqa: RUF015 - every node must import Paddle
    devices.try_once(case, servers)
    answers: list[Inspected] = []
    machine = Machine(servers, (claimed or build.devices(case.device))[:1], sandboxes)
    launch, _ = machine.run(Task(case), ["inspector"], lambda: lambda worker, answer: answers.append(answer))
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
    return Version(case, build, inspected, settings, launch.failure, bool(sandboxes and sandboxes.last_wrote), fallback)
