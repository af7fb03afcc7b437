"""Who is to blame for a launch that ended early, and what became of it."""

from __future__ import annotations

import re
import signal
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from suite import callers
from suite.runtime.launch import parting
from suite.runtime.launch.worker import LOST, Worker
from suite.schema.messages import STREAMING, Progress, WentOn
from suite.schema.record import BEFORE_TRAINING, Failure, Step
from suite.trace.collective_calls import CollectiveCall

REMEDIES = {
    "memory": "Give the run more memory, or make its model or batch smaller",
    "disk": "Make room on the disk, or point TMPDIR at a larger one",
    "room": "Give the gate a smaller batch, or cards with more memory; or set verify.reference=none",
    "turn": "Its card admits one process at a time: end any other, and have processes share it by "
    "`nvidia-smi -c DEFAULT` or MPS; or set verify.reference=none",
}


class UpdateTally:
    """Finds a rank that leaves out an update which another makes. The two would wait for each other until `timeout`."""

    def __init__(self) -> None:
        self._went_on: defaultdict[int, defaultdict[int, list[WentOn]]] = defaultdict(lambda: defaultdict(list))
        """By step and rank, where it went on without one."""
        self._updated: dict[int, int] = {}
        """By step, the first rank that made it."""
        self._suspected: tuple[int, int, str] | None = None

    def heard(self, rank: int, message: WentOn | Step) -> Failure | None:
        lines = self._went_on[message.step]
        self._went_on.pop(message.step - 3, None)
        if isinstance(message, WentOn):
            lines[rank].append(message)
        else:
            self._updated = {message.step: rank} | {n: r for n, r in self._updated.items() if n > message.step - 3}
        if (other := self._updated.get(message.step)) is not None:
            usual = len(lines[other])
            for late, excess in ((each, lines[each][usual:]) for each in lines if len(lines[each]) > usual):
                said = f"rank {late} made no update where rank {other} made one"
                if sum(each.surely for each in lines[late]) > sum(each.surely for each in lines[other]):
                    return Failure("skipped", "rank", late, f"{said}: it went on at {excess[0].line}")
                self._suspected = message.step, late, said
        if isinstance(message, Step) and self._suspected and self._suspected[:2] == (message.step, rank):
            self._suspected = None
        return None

    def explained(self, failure: Failure) -> Failure:
        """A hang may be that of a rank which went on to a collective without its update."""
        if self._suspected and failure.kind == "hung":
            return replace(failure, message=f"{failure.message}; {self._suspected[2]}")
        return failure


def broken(workers: Iterable[Worker]) -> list[Worker]:
    """Those that ended badly, the likeliest cause first."""
    found = [worker for worker in workers if worker.ended and worker.ended.error]
    return sorted(found, key=lambda worker: (bool(worker.ended and worker.ended.secondary), worker.ended_at))


def crash(worker: Worker, status: int | None, server_log: str) -> Failure:
    """For a worker that was lost, its exit status and its server's output speak, where they are known."""
    assert worker.ended
    how, log, wanting = worker.ended.error, worker.log.last(60), str(worker.ended.wanting)
    if worker.ended is LOST:
        how, log = _describe(status), worker.log.last(50) or server_log
        wanting = "memory" if status == -signal.SIGKILL and worker.role != "rank" else ""
    if worker.lacks == "turn" or (worker.lacks and worker.role != "rank"):
        wanting = worker.lacks
    if wanting:
        return Failure("starved", *_who(worker), f"{worker.title} {how.rstrip('.')}. {REMEDIES[wanting]}", log)
    message, tensor = f"{worker.title} {how}", worker.ended.tensor
    return Failure("left" if how.startswith("left") else "crashed", *_who(worker), message, log, tensor)


def hang(stuck: list[Worker], how: str) -> Failure:
    """The culprit is the rank that is farthest behind, unless all of them wait for the reference."""

    def behind(worker: Worker) -> tuple[int, int, bool]:
        position = worker.position or Progress(BEFORE_TRAINING, -1)
        # A rank that waits for a peer does so inside Paddle or its device. One that is stuck elsewhere is the cause.
        top = re.search(r'File "(.*?)"', worker.stack.rpartition("Current thread")[2])
        return position.step, position.stage, bool(top and re.search("/paddle/|/devices/virtual/", top[1]))

    ranks = [w for w in stuck if w.role == "rank" and not (w.position and w.position.stage == STREAMING)]
    culprit = min(ranks, key=behind) if ranks else next((w for w in stuck if w.role != "rank"), stuck[0])
    shown = [culprit, *(worker for worker in stuck if worker.role in ("rank", "copy") and worker is not culprit)]
    log = "\n".join(f"{worker.title}:\n{worker.stack}" for worker in shown)
    remedy = "" if ranks else ". If it is only slow, raise timeout"
    return Failure("hung", *_who(culprit), f"{culprit.title} hung: it {how}{remedy}", log)


def at_a_collective(failure: Failure, ranks: list[Worker], calls: dict[int, list[CollectiveCall]]) -> Failure:
    """A rank that crashed by itself never came to the next collective either, which is not worth saying."""
    abandoned = failure.kind != "crashed" or all(rank.ended.secondary for rank in broken(ranks) if rank.ended)
    where = parting.describe(calls, {rank.rank: _whereabouts(rank) for rank in ranks} if abandoned else None)
    return replace(failure, message=f"{failure.message.rstrip('.')}. {where}") if where else failure


def _whereabouts(rank: Worker) -> str:
    line = callers.line_in(rank.stack.rpartition("Current thread")[2])
    return f" and is at {Path(line.file).name}:{line.number}" if line else "" if rank.stack else " and has ended"


def _who(worker: Worker) -> tuple[str, int | None]:
    return worker.role, worker.rank if worker.role == "rank" else None


def _describe(status: int | None) -> str:
    if status is None:
        return "ended without a word"
    if status == -signal.SIGKILL:
        return "was killed by SIGKILL, as when the system runs out of memory"
    if status < 0:
        return f"was killed by {signal.Signals(-status).name}"
    return f"exited with status {status}" if status else "left early with status 0"
