"""What to do when a device runs out of memory: ask less of it, until only the job itself is left to blame.

First the ranks and the reference take turns. Then the reference keeps its large tensors on the host.

At that point a workload's tensor-parallel and pipeline ranks also build the whole model on the host, and move only
their part. Where a card admits one process, a workload is verified in turns from the start.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from suite.runtime.launch.launch import Launch
from suite.schema.case import Case
from suite.schema.messages import Task
from suite.schema.record import Effect, Failure, Note

ADDED = "It fits when nothing is verified. Give the gate a smaller batch, or cards with more memory"


@dataclass
class Thrift:
    """What a job's launches have had to give up so far. Its later ones begin there."""

    takes_turns: bool = False
    offloads: bool = False

    def applied(self, task: Task) -> Task:
        asked = task.case.verify.device
        offloads = self.offloads or asked == "offload"
        turns = self.takes_turns or asked in ("turns", "offload")
        return replace(task, takes_turns=turns, offloads=offloads, spreads_updates=task.spreads_updates and not turns)

    def can_tighten(self, launch: Launch) -> bool:
        return bool(_next_way(launch))

    def tighten(self, launch: Launch) -> bool:
        """Whether the launch was crowded, and is worth making again."""
        way = _next_way(launch)
        self.takes_turns |= way == "turns"
        self.offloads |= way == "offload"
        return bool(way)

    def notes(self, case: Case) -> list[Note]:
        way = "offload" if self.offloads else "turns"
        if not (self.takes_turns or self.offloads) or case.verify.device in (way, "cpu"):
            return []
        how = "ran after them" + (", with its weights on the host" if self.offloads else "")
        said = f"The reference did not fit beside the ranks, and {how}. To begin so, set verify.device={way}."
        return [Note(Effect.REMARK, said)]


def _next_way(launch: Launch) -> str:
    task, worker = launch.task, launch.crowded
    if worker is None:
        return ""
    if "reference" in launch.workers and not task.takes_turns:
        return "turns"
    # A workload's rank first builds the whole model, where a user's would build its own part.
    holds_whole = worker.role != "rank" or (task.case.mesh.splits_model and not task.setup.traits.script)
    return "offload" if holds_whole and worker.lacks == "room" and not task.offloads else ""


def is_in_doubt(launch: Launch) -> bool:
    """A rank ran out on a card of its own, but while it held tensors for the checks too."""
    worker, failure = launch.crowded, launch.failure
    return bool(worker and failure and failure.is_regression and launch.task.mode == "verified")


def unwatched(task: Task) -> Task:
    """The job as it is without the checks. One more step takes in whatever follows the last."""
    return replace(task, mode="profiled", watched=(), case=replace(task.case, steps=task.case.steps + 1))


def excused(launch: Launch) -> Failure:
    assert launch.crowded and launch.failure
    message = f"{launch.crowded.title} ran out of memory on its device, because of the suite's own tensors. {ADDED}"
    return replace(launch.failure, kind="starved", message=message)
