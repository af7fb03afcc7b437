"""The verified launch, and the launches that repeat part of it."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Sequence
from dataclasses import replace

from suite.checks import baselines, resumption
from suite.checks.common import complete
from suite.config.resizing import resized
from suite.errors import UsageError
from suite.gate import resharded_resume
from suite.gate.version import Machine, Version, inspect
from suite.runtime.launch.launch import Launch
from suite.runtime.launch.recorder import Recorder
from suite.runtime.launch.worker import Worker
from suite.schema.baseline import Baseline
from suite.schema.messages import Role, Task
from suite.schema.record import Effect, Note, Rank, Record, Resumed, Step, Trace

ATTEMPTS = 3
SaveLog = Callable[[str, str], None]
OnStep = Callable[[int], None]
AddPerturbed = Callable[[Record, Baseline | None], Record]


def verify(version: Version, machine: Machine, save_log: SaveLog, on_step: OnStep = lambda step: None) -> Record:
    record, add_perturbed = before_perturbed(version, machine, save_log, on_step)
    return add_perturbed(record, None)


def before_perturbed(
    version: Version, machine: Machine, save_log: SaveLog, on_step: OnStep
) -> tuple[Record, AddPerturbed]:
    """The perturbed runs wait until the baseline is known, since its own may serve."""
    case, setup = version.case, version.inspected.setup
    if version.failure:
        # Rank 0 would meet the same error in the same code.
        failure = replace(version.failure, role="rank", rank=0)
        failure = replace(failure, message=failure.message.replace("the inspector", "building the model"))
        save_log("rank0", failure.log)
        return Record(case, version.build, setup, version.settings, [Rank()] * case.world_size, failure), _unchanged
    roles: list[Role] = ["rank"] if setup.reference.mode == "none" else ["rank", "reference"]
    launch, recorder = _launch(version.task("verified"), roles, machine, on_step=on_step)
    for name, worker in launch.everyone.items():
        save_log(name, worker.log.text())
    record = recorder.record(launch, version.build, version.settings)
    if case.verify.resume and complete(record) and any(recorder.checkpoints.values()):
        if case.verify.resume_world_size:
            record = _resume_resized(record, machine, recorder)
        else:
            record = replace(record, resumed=_resume(version, machine, recorder))
    elif case.verify.resume and complete(record) and recorder.marks and not record.noted(Effect.UNVERIFIED, "resume"):
        record = _resume_script(version, machine, recorder, record, save_log)

    def add_perturbed(record: Record, baseline: Baseline | None) -> Record:
        if served := baselines.borrowed(record, baseline):
            return served
        with machine.launch(version.task("verified"), ["perturbed", "mirrored"], recorder) as perturbed_runs:
            perturbed_runs.run()
        for name, worker in perturbed_runs.everyone.items():
            save_log(name if name in perturbed_runs.workers else f"perturbed-{name}", worker.log.text())
        measured = recorder.record(launch, version.build, version.settings)
        trace = replace(measured.trace, unfolded=record.trace.unfolded)
        return replace(record, failure=perturbed_runs.failure, trace=trace, single_losses=measured.single_losses)

    owed = "reference" in roles and setup.reference.perturbs and not setup.reference.perturbed_in_step
    return record, add_perturbed if owed and complete(record) else _unchanged


def _unchanged(record: Record, baseline: Baseline | None) -> Record:
    return record


def _launch(
    task: Task,
    roles: Sequence[Role],
    machine: Machine,
    checkpoints: dict[int, bytes] | None = None,
    on_step: OnStep = lambda step: None,
) -> tuple[Launch, Recorder]:
    """A port that another program took first says nothing about the case, so that is tried again."""
    for _ in range(ATTEMPTS):
        recorder = Recorder(task)

        def listen(worker: Worker, message: object, recorder: Recorder = recorder) -> None:
            recorder(worker, message)
            if isinstance(message, Step) and worker.rank == 0:
                on_step(message.step)

        with machine.launch(task, roles, listen) as launch:
            launch.checkpoints = checkpoints or {}
            launch.run()
        if not launch.port_was_taken:
            return launch, recorder
    assert launch.failure
    launch.failure = replace(launch.failure, role="launcher", rank=None, message="no free port could be had")
    return launch, recorder


def _resume(version: Version, machine: Machine, unbroken: Recorder) -> Resumed:
    start = version.case.resume_step
    launch, resumed = _launch(version.task("resumed"), ["rank"], machine, unbroken.checkpoints)
    if launch.failure:
        return Resumed(start, failure=launch.failure)
    order = {"learning rate": 0, "gradient": 1, "weight": 3}
    for step in range(start, version.case.steps):
        differences = []
        for rank, digests in sorted(unbroken.digests[step].items()):
            then, now = digests.tensors, resumed.digests[step][rank].tensors
            differences += [(step, rank, *key) for key in then | now if then.get(key) != now.get(key)]
        if differences:
            return Resumed(start, sorted(differences, key=lambda difference: order.get(difference[2], 2))[:20])
    return Resumed(start)


def _resume_script(version: Version, machine: Machine, unbroken: Recorder, record: Record, save_log: SaveLog) -> Record:
    """The script loads its own checkpoint, whichever step that is from, and is stopped after one update."""
    ranks = range(version.case.world_size)
    whole = {step: marks for step, marks in sorted(unbroken.marks.items()) if len(marks) == len(ranks)}
    saves = {step: sum(mark.saves for mark in marks.values()) for step, marks in whole.items()}
    saved_before = min(step for step, count in saves.items() if count == max(saves.values()))

    def not_honoured(why: str) -> Record:
        return replace(record, notes=[*record.notes, Note(Effect.UNVERIFIED, why, ("resume",))])

    if not saved_before and not (machine.sandboxes and machine.sandboxes.writes.written):
        return not_honoured("the script saved no checkpoint. Raise steps, or have it save sooner")
    launch, resumed = _launch(version.task("resumed"), ["rank"], machine)
    for name, worker in launch.workers.items():
        save_log(f"resumed-{name}", worker.log.text())
    if launch.failure:
        return replace(record, resumed=Resumed(saved_before, failure=launch.failure))
    if len(resumed.marks[0]) < len(ranks):
        return not_honoured("with model.resume_args the script took no step. Leave it some to take")
    then = {step: [marks[rank].digests for rank in ranks] for step, marks in whole.items()}
    found, notes = resumption.compare(then, [resumed.marks[0][rank].digests for rank in ranks], saved_before)
    return replace(record, resumed=found, notes=[*record.notes, *notes])


def _resume_resized(record: Record, machine: Machine, unbroken: Recorder) -> Record:
    case = resized(record.case)
    try:
        version = inspect(case, machine.servers, machine.sandboxes)
        obstacle = version.failure.message if version.failure else version.inspected.unsupported
    except UsageError as error:
        obstacle = str(error)
    if obstacle:
        note = Note(Effect.UNVERIFIED, f"the case cannot run on {case.world_size} ranks. {obstacle}", ("resume",))
        return replace(record, notes=[*record.notes, note])
    everything = dict.fromkeys(range(case.world_size), pickle.dumps(list(unbroken.checkpoints.values())))
    launch, resumed = _launch(version.task("resumed"), ["rank"], machine, everything)
    if launch.failure:
        return replace(record, resumed=Resumed(case.resume_step, failure=launch.failure))
    found = resharded_resume.differences(unbroken, resumed, resumed.record(launch, version.build, version.settings))
    return replace(record, resumed=Resumed(case.resume_step, found))


def again(version: Version, machine: Machine, summarised: bool = True) -> Trace | None:
    """The trace of one more launch. None if it did not finish. Summaries need the reference beside the ranks."""
    referenced = summarised and version.inspected.setup.reference.mode != "none"
    launch, recorder = _launch(version.task("verified"), ["rank", "reference"] if referenced else ["rank"], machine)
    record = recorder.record(launch, version.build, version.settings)
    return record.trace if complete(record) else None
