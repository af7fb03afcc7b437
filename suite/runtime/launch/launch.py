"""One launch: its workers from start to end."""

from __future__ import annotations

import contextlib
import queue
import re
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from suite.errors import CannotJudgeError
from suite.runtime.launch import blame, interrupt
from suite.runtime.launch.servers import Server, confined
from suite.runtime.launch.spawn import Spawner
from suite.runtime.launch.worker import LOST, Worker, worker_name
from suite.runtime.sandbox.keeper import Sandboxes
from suite.runtime.sandbox.sandbox import Sandbox
from suite.schema.messages import Ended, Hello, Inquiry, Progress, Role, Summon, Task, Tick, Turn, WentOn
from suite.schema.record import BEFORE_TRAINING, Failure, Step
from suite.trace.channel import Address, Channel, Listener

POLL, LATE_POLL = 0.1, 0.5
"""Seconds of silence after which the servers are asked whether a worker has died."""
GRACE = 0.4
"""Seconds to wait after one rank's end for the others' accounts of it."""
START_SECONDS = 120
"""Allowed for a new interpreter to import Paddle, if `timeout` is shorter."""
INSPECT_SECONDS = 30
"""Allowed for building the model before any rank starts, if `timeout` is shorter."""
PORT_TAKEN = re.compile(r"Address already in use|Bind to \S+ failed|TCPServer::create")
"""Paddle 3 names no cause: it aborts while creating its store."""
OVERDUE = "it was stopped after {:g} s. Raise timeout, of which it may use a quarter"


Listen = Callable[[Worker, Any], None]


class Launch:
    def __init__(
        self,
        nodes: list[Server],
        task: Task,
        roles: Sequence[Role],
        listen: Listen,
        devices: Sequence[str] = (),
        sandboxes: Sandboxes | None = None,
    ) -> None:
        task = replace(task, case=confined(task.case))
        self.task, self._nodes, self._listen = task, nodes, listen
        self.checkpoints: dict[int, bytes] = {}
        self.on_trained: Callable[[], None] = lambda: None
        self.failure: Failure | None = None
        self.is_void = False
        """Another launch is to take its place."""
        workers = [Worker(role, n) for role in roles for n in range(task.case.world_size if role == "rank" else 1)]
        self.workers = {worker.name: worker for worker in workers}
        self.ranks = [worker for worker in workers if worker.role == "rank"]
        self.copies: dict[str, Worker] = {}
        """Those that serve the reference. It can go on without a script's copies, and not without the others."""
        self._omissions, self._began = blame.UpdateTally(), time.monotonic()
        self._cause: Failure | None = None
        """Why the ranks are to be stopped, though none has broken down."""
        self.seconds = 0.0
        self._callers: dict[str, Address] = {}
        self._inbox: queue.SimpleQueue[tuple[Worker, Any]] = queue.SimpleQueue()
        self._waiting: list[Worker] = []
        self._vacated = False
        self._sandboxes, self._held = sandboxes, contextlib.ExitStack()
        self._sandbox_of: dict[str, Sandbox] = {}
        self._listener = Listener(task.case.launcher.host, self._serve)
        self._spawner = Spawner(task.case, nodes, self._listener.address, list(devices))

    def __enter__(self) -> Launch:
        with contextlib.ExitStack() as on_error:
            on_error.push(self)
            if self._sandboxes:
                self._make_sandboxes(self._sandboxes)
            if self.ranks:
                self._spawner.ranks()
            for worker in self.workers.values():
                if worker.role != "rank":
                    self._spawner.helper(worker.role)
            on_error.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self.seconds = time.monotonic() - self._began
        self._spawner.close()
        self._listener.close()
        for worker in self.everyone.values():
            if worker.channel:
                worker.log.closed.wait(1)
                worker.channel.close()
        self._held.close()
        if self._sandboxes and self.ranks and (self.port_was_taken or self.is_void):
            self._sandboxes.try_again(self._sandbox_of[self.ranks[0].name])

    @property
    def everyone(self) -> dict[str, Worker]:
        return self.workers | self.copies

    def _summon(self, wanted: Summon) -> None:
        for number in range(wanted.count):
            worker = Worker(wanted.role, sum(each.role == wanted.role for each in self.copies.values()))
            self.copies[worker.name], self._callers[worker.name] = worker, wanted.address
            try:
                if self._sandboxes:
                    self._sandbox_of[worker.name] = self._held.enter_context(self._sandboxes.for_helper(self.task.case))
            except OSError as error:  # the steps so far can still be judged
                worker.end(Ended(f"could not be given its files: {error}", wanting="disk"))
            else:
                self._spawner.helper(worker.role, worker.rank, wanted.beside[number] if wanted.beside else None)

    def _fate(self, asked: Inquiry) -> Failure | None:
        team = [copy for name, copy in self.copies.items() if self._callers[name] == asked.address]
        if broken := blame.broken(team):
            return self._crash(broken[0])
        return self._hang("stopped making progress", team) if asked.overdue else None

    def _make_sandboxes(self, sandboxes: Sandboxes) -> None:
        """The ranks share one, and every other worker has its own."""
        for name, worker in self.workers.items():
            if worker.role != "rank":
                self._sandbox_of[name] = self._held.enter_context(sandboxes.for_helper(self.task.case))
        if self.ranks:
            shared = self._held.enter_context(sandboxes.for_ranks(self.task.case, self.task.mode))
            self._sandbox_of |= {rank.name: shared for rank in self.ranks}

    def _serve(self, channel: Channel) -> None:
        hello: Hello = channel.receive()
        worker = self.everyone[worker_name(hello.role, hello.rank)]
        if hello.log:
            worker.log.drain(cast(Any, channel.reader))
            channel.close()
            return
        if hello.node:
            channel.expect_presence()  # or sending to a node that is cut off would block for minutes
        worker.channel = channel
        self._inbox.put((worker, hello))
        with contextlib.suppress(EOFError):
            while True:
                self._inbox.put((worker, channel.receive()))
        self._inbox.put((worker, LOST))

    def send(self, worker: Worker, message: Any) -> None:
        assert worker.channel
        with contextlib.suppress(EOFError):  # its reader reports the loss
            worker.channel.send(message)

    @property
    def over(self) -> bool:
        return self.failure is not None or all(worker.ended for worker in self.workers.values())

    @property
    def port_was_taken(self) -> bool:
        before_training = all(not rank.position or rank.position.step == BEFORE_TRAINING for rank in self.ranks)
        return bool(self.failure and before_training and any(PORT_TAKEN.search(r.log.text()) for r in self.ranks))

    @property
    def crowded(self) -> Worker | None:
        """The one for which a device had no room, even if its script went on regardless."""
        if self.task.case.device == "cpu":
            return None
        suspects = [*blame.broken(self.everyone.values()), *(self.everyone.values() if self.over else ())]
        return next((worker for worker in suspects if worker.lacks), None)

    def run(self, until: Callable[[], bool] = lambda: False) -> None:
        """Pass messages to the listener until `until` holds or the launch is over."""

        def aides() -> list[Worker]:
            return blame.broken(worker for worker in self.copies.values() if worker.role != "copy")

        def due() -> bool:
            return until() or self.over or bool(self._cause or blame.broken(self.ranks) or aides())

        if not self._pump(due, self._patience):
            self._fail(self._hang(f"made no progress for {self.task.case.timeout:g} s"))
        elif reason := interrupt.reason():
            self.failure = Failure("killed", "rank", None, reason)
        elif self._cause:
            self._fail(self._cause)
        elif blame.broken(self.ranks) or aides():
            self._pump(lambda: all(rank.ended for rank in self.ranks), lambda: GRACE, renew=False)
            first = (blame.broken(self.ranks) or aides())[0]
            silent = first.ended and first.ended.secondary and not all(rank.ended for rank in self.ranks)
            self._fail(self._hang("kept the others waiting until Gloo gave up") if silent else self._crash(first))
        elif self.over and not self.failure and (broken := blame.broken(self.workers.values())):
            self.failure = self._crash(broken[0])
        for worker in self.workers.values():  # whatever became of the others follows from it
            if worker.ended and worker.ended.unsupported and not interrupt.reason():
                self.failure = Failure("unsupported", worker.role, None, worker.ended.unsupported)
        if self.failure and not Path(workdir := self.task.case.tree.workdir).is_dir():
            raise CannotJudgeError(f"The working directory {workdir} was deleted during the run.")

    def _patience(self) -> float:
        """A worker that is not forked first imports Paddle, which is not the case's doing."""
        starting = any(not worker.position and not worker.ended for worker in self.workers.values())
        if not self.ranks:
            return max(self.task.case.timeout, INSPECT_SECONDS if self.task.case.on_host else START_SECONDS)
        return max(self.task.case.timeout, START_SECONDS if starting and not self.task.case.forks else 0)

    def _pump(self, until: Callable[[], bool], patience: Callable[[], float], renew: bool = True) -> bool:
        """Return False if patience ran out."""
        since, wait = time.monotonic(), POLL
        while not until() and not interrupt.reason():
            try:
                wait = LATE_POLL if self._take(wait) else POLL
                since = time.monotonic() if renew else since
            except queue.Empty:
                for child in self._spawner.statuses() if self._inbox.empty() else ():
                    for name in child.workers:
                        self.everyone[name].end(LOST)
            if time.monotonic() - since > patience():
                return False
        return True

    def _take(self, wait: float) -> bool:
        """One message, or a burst of a long run's ticks, for which it returns True. Its ranks feel all that is done."""
        worker, message = self._inbox.get(timeout=wait)
        for _ in range(self._inbox.qsize()):
            if not isinstance(message, Tick):
                break
            self._listen(worker, message)
            worker, message = self._inbox.get()
        self._handle(worker, message)
        return isinstance(message, Tick)

    def _handle(self, worker: Worker, message: Any) -> None:
        if isinstance(message, WentOn | Step):
            self._cause = self._cause or self._omissions.heard(worker.rank, message)
        # Only while it goes on: the end of a rank that has waited in vain is a hang, however late it comes.
        plan = self.task.setup.shortening if isinstance(message, Progress | Step) else None
        if plan and time.monotonic() - self._began > plan.seconds:
            self._cause = self._cause or Failure("overdue", "suite", None, OVERDUE.format(plan.seconds))
        if isinstance(message, Hello):
            worker.hello = message
            self.send(worker, self._sandbox_of.get(worker.name))
            self._waiting.append(worker)
        elif isinstance(message, Address):
            self.task = replace(self.task, reference=message)
        elif isinstance(message, Summon):
            self._summon(message)
        elif isinstance(message, Inquiry):
            self.send(worker, self._fate(message))
        elif isinstance(message, Progress):
            worker.position = message
        elif isinstance(message, Ended):
            worker.end(message)
            if worker.role == "rank" and all(rank.ended == Ended() for rank in self.ranks):
                self._stop_ranks()  # which frees their memory
                self.on_trained()
            elif worker.name in self.copies and worker.ended == Ended():  # and theirs, while a long run goes on
                self._spawner.stop(spare=self.everyone.keys() - {worker.name})
        else:
            self._listen(worker, message)
        reference = self.workers.get("reference")
        address_known = reference is None or self.task.reference or reference.ended
        for ready in [waiting for waiting in self._waiting if address_known or waiting.role != "rank"]:
            self._waiting.remove(ready)
            address = self._callers.get(ready.name, self.task.reference)
            self.send(ready, replace(self.task, reference=address, checkpoint=self.checkpoints.get(ready.rank)))

    def _stop_ranks(self) -> None:
        self._spawner.stop(spare=["reference", *self.copies])
        reference = self.workers.get("reference")
        if self.task.takes_turns and reference and reference.position and not self._vacated:
            self._vacated = True
            self.send(reference, Turn())

    def _fail(self, failure: Failure) -> None:
        """Stop the ranks, but let the reference judge the steps that it already has."""
        self._stop_ranks()
        if failure.is_regression and failure is not self._cause:
            calls = {rank.rank: self._spawner.collectives(rank.rank) for rank in self.ranks}
            failure = self._omissions.explained(blame.at_a_collective(failure, self.ranks, calls))
        reference = self.workers.get("reference")
        if reference and failure.role == "rank" and all(r.position and r.position.step >= 0 for r in self.ranks):
            self._pump(lambda: reference.ended is not None, lambda: self.task.case.timeout)
        self.failure = failure

    def _crash(self, worker: Worker) -> Failure:
        time.sleep(POLL)  # for its last output, and for the kernel to hand over its status
        statuses = self._spawner.statuses() if worker.ended is LOST else {}
        own = next((status for child, status in statuses.items() if child.workers == (worker.name,)), None)
        return blame.crash(worker, own, self._nodes[worker.hello.node if worker.hello else 0].log.last(20))

    def _hang(self, how: str, stuck: list[Worker] | None = None) -> Failure:
        stuck = stuck or [worker for worker in self.workers.values() if not worker.ended]
        known = {worker.name: len(worker.log.text()) for worker in stuck}
        running = [worker.hello for worker in stuck if worker.hello and worker.position and not worker.ended]
        for node, server in enumerate(self._nodes):
            server.ask("dump_stacks", [hello.pid for hello in running if hello.node == node])
        time.sleep(GRACE)
        for worker in stuck:
            worker.stack = worker.log.text()[known[worker.name] :].strip()[:4000] or worker.log.last(20)
        return blame.hang(stuck, how)
