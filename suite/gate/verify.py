"""The verified launch, the perturbed runs that follow it, and launches that repeat it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import IO

from suite.checks.common import complete
from suite.errors import CannotJudgeError
from suite.gate.version import Machine, Version
from suite.runtime.launch.launch import Launch
from suite.runtime.launch.recorder import Recorder
from suite.schema.messages import Mode, Role
from suite.schema.record import Effect, Note, Rank, Record, Trace


@dataclass(frozen=True)
class Finished:
    """A launch that is over, with all that it reported."""

    version: Version
    launch: Launch
    recorder: Recorder

    def record(self) -> Record:
        return self.recorder.record(self.launch, self.version.build, self.version.settings)


def launched(
    version: Version, machine: Machine, mode: Mode, roles: Sequence[Role], checkpoints: dict[int, bytes] | None = None
) -> Finished:
    task = version.task(mode)
    return Finished(version, *machine.run(task, roles, lambda: Recorder(task), checkpoints=checkpoints))


def verified(
    version: Version,
    machine: Machine,
    metrics: IO[str] | None = None,
    until: Callable[[Recorder], bool] = lambda _: False,
) -> tuple[Record, Finished | None]:
    """The ranks, with the reference beside them. No launch is made of a model that could not even be built."""
    if failure := version.failure:
        message = failure.message.replace("the inspector", "building the model")
        failure = replace(failure, role="rank", rank=0, message=message)
        machine.save_log("rank0", failure.log)
        ranks = [Rank()] * version.case.world_size
        return Record(version.case, version.build, version.inspected.setup, version.settings, ranks, failure), None
    task = version.task("verified")
    finished = Finished(version, *machine.run(task, _roles(version), lambda: Recorder(task, metrics), until))
    record = finished.record()
    notes = [] if finished.launch.crowded else machine.thrift.notes(version.case)
    notes = [*notes, Note(Effect.REMARK, version.fallback)] if version.fallback else notes
    return replace(record, notes=[*record.notes, *notes]), finished


def with_perturbed_runs(record: Record, finished: Finished | None, machine: Machine) -> Record:
    """Those that need the ranks' random draws have already trained, beside the reference."""
    method = record.setup.reference
    if not (finished and complete(record) and method.perturbs) or method.mode == "none" or method.perturbed_in_step:
        return record
    pair: list[Role] = ["perturbed", "mirrored"]
    task, recorder = finished.version.task("verified"), finished.recorder
    for roles in [pair[:1], pair[1:]] if finished.launch.task.takes_turns else [pair]:
        launch, _ = machine.run(task, roles, lambda: recorder, until=lambda heard: heard.envelopes.parted is not None)
        if launch.failure:
            break
    measured = finished.record()
    return replace(record, failure=launch.failure, trace=measured.trace, single_losses=measured.single_losses)


def again(version: Version, machine: Machine, summarised: bool = True, stirred: bool = False) -> Trace | None:
    """The trace of one more launch. None if it did not finish. Summaries need the reference beside the ranks."""
    task = replace(version.task("verified"), stirred=stirred)
    launch = machine.run(task, _roles(version) if summarised else ["rank"], lambda: Recorder(task))
    record = Finished(version, *launch).record()
    if record.failure and not record.failure.is_regression:  # or the first launch would stand for code that repeats
        raise CannotJudgeError(f"In a further launch, {record.failure.message}")
    return record.trace if complete(record) else None


def _roles(version: Version) -> list[Role]:
    return ["rank"] if version.inspected.setup.reference.mode == "none" else ["rank", "reference"]
