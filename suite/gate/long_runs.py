"""What a job does otherwise for a long run: it logs as it goes, stops at a red check, and seldom launches it again."""

from __future__ import annotations

import contextlib
import fcntl
import functools
import json
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import IO

from suite import checks
from suite.checks import drift, outcome
from suite.checks.common import complete
from suite.checks.drift import curves, long_runs
from suite.errors import CannotJudgeError
from suite.gate import diagnosis, repeats, verify
from suite.gate.version import Machine, Version
from suite.runtime.launch.recorder import Recorder
from suite.runtime.launch.scratch import scratch
from suite.schema.baseline import Baseline
from suite.schema.case import Case
from suite.schema.record import Failure, Record, Trace
from suite.schema.results import CaseFolder

LEAST_PAUSE, SHARE = 0.25, 0.001
"""Between two looks at the run so far, in seconds; and the most of its time that they take."""


@contextlib.contextmanager
def metrics_file(case: Case, folder: CaseFolder) -> Iterator[IO[str] | None]:
    """It is locked while the job lives, so that `suite upload` can tell a run that was killed."""
    if not case.is_long:
        yield None
        return
    with folder.metrics.open("w", buffering=1) as file:
        with contextlib.suppress(OSError):  # not every shared disk has locks
            fcntl.flock(file, fcntl.LOCK_EX)
        file.write(json.dumps([case.title, time.time()]) + "\n")
        yield file


class Alarm:
    """Judges the run so far, now and then. `drift` has no say: a run that is to be promoted must reach its end."""

    def __init__(self, version: Version) -> None:
        self._version, self._next = version, 0.0
        self.failure: Failure | None = None

    def __call__(self, recorder: Recorder) -> bool:
        if not self.failure and (now := time.monotonic()) > self._next:
            self.failure = self._red(recorder.record(None, self._version.build, self._version.settings))
            self._next = now + max(LEAST_PAUSE, (time.monotonic() - now) / SHARE)
        return self.failure is not None

    def _red(self, record: Record) -> Failure | None:
        """Not before the reference has had its say on the step: it may know why a difference proves nothing."""
        if any(rank.finished and rank.taken < record.case.steps for rank in record.ranks):
            return Failure("stopped", "rank", None, "the run was stopped, since a rank had ended")
        pending = record.setup.reference.mode != "none" and record.compared_steps < self._version.case.verified_steps
        for finding in checks.judge(record, None):
            settled = not pending or (finding.step or 0) < record.compared_steps
            if finding.status == "fail" and finding.correctness and finding.check != "completion" and settled:
                return Failure("stopped", "rank", None, f"the run was stopped, since {finding.check} had failed")
        return None


def verified(version: Version, machine: Machine, metrics: IO[str]) -> tuple[Record, verify.Finished | None]:
    alarm = Alarm(version)
    record, finished = verify.verified(version, machine, metrics, alarm)
    return record if record.failure or not alarm.failure else replace(record, failure=alarm.failure), finished


def repeated(
    record: Record, baseline: Baseline | None, ours: Version, other: Version | None, machine: Machine
) -> tuple[Record, Baseline | None]:
    """Its first steps show whether code repeats itself."""
    steps = long_runs.EARLY
    then = baseline and replace(baseline, trace=long_runs.cut(baseline.trace, steps))
    if baseline and drift.check(record, baseline)[0].brief == "identical":
        return replace(record, repeatable=True), baseline
    now = replace(record, trace=long_runs.cut(record.trace, steps))
    now, then = repeats.settle(now, then, ours.first(steps), other and other.first(steps), machine)
    return replace(now, trace=record.trace), baseline and then and replace(then, trace=baseline.trace)


def with_spread(
    record: Record, baseline: Baseline | None, ours: Version, other: Version | None, machine: Machine
) -> tuple[Record, Baseline | None]:
    """Each perturbed run is a whole run. They are made for a new baseline, or once a curve has to be judged."""
    if not (record.trace.curve or (baseline and baseline.trace.curve)) or outcome.objection(record):
        return record, baseline
    if baseline is None:
        owed = record.case.baseline.missing in ("error", "record") and not record.absence.new
        return replace(record, trace=_perturbed(record.trace, ours, machine)) if owed else record, None
    if (found := drift.check(record, baseline)[0]).status == "pass":  # should it be promoted, these runs still serve
        return replace(record, trace=_with(record.trace, curves.of(baseline.trace).spread)), baseline
    if found.brief != long_runs.NO_SPREAD:
        return record, baseline
    with scratch() as root:
        if baseline.origin.source != "version":
            same_build = baseline.paddle == ours.build.paddle
            other = diagnosis.recorded_by(baseline, ours, machine, root) if same_build else None
        if other and not other.failure and _begins_alike(other, baseline, machine):
            return record, replace(baseline, trace=_perturbed(baseline.trace, other, machine))
    return replace(record, trace=_perturbed(record.trace, ours, machine)), baseline


def _begins_alike(version: Version, baseline: Baseline, machine: Machine) -> bool:
    """A commit need not hold all that a stored baseline was recorded with."""
    if baseline.origin.source == "version":
        return True
    again = verify.again(version.first(long_runs.EARLY), machine, summarised=False)
    return again is not None and again.losses == long_runs.cut(baseline.trace, long_runs.EARLY).losses


def _perturbed(trace: Trace, version: Version, machine: Machine) -> Trace:
    """With no spread if one of them fails, ends at another step, or does not differ: too few would mean nothing."""
    runs, case = [curves.of(trace)], version.case
    case = replace(case, verify=replace(case.verify, steps=1, every=case.steps, resume=False, resume_world_size=None))
    for number in range(1, 1 + curves.PERTURBED_RUNS):
        scaled = replace(case, loss_factor=case.loss_factor * (1 + number * 1e-5))  # for a static workload
        task = replace(version.task("verified"), case=scaled, perturbation=number)
        launch, recorder = machine.run(task, ["rank"], functools.partial(Recorder, task))
        record = recorder.record(launch, version.build, version.settings)
        if record.failure and not record.failure.is_regression:
            raise CannotJudgeError(f"In a perturbed run, {record.failure.message}")
        runs.append(curves.of(record.trace))
        if not complete(record) or runs[-1].steps != runs[0].steps or runs[-1].digests == runs[0].digests:
            return trace
    return _with(trace, curves.spread(runs))


def _with(trace: Trace, spread: curves.Spreads) -> Trace:
    return replace(trace, curve=replace(curves.of(trace), spread=spread))
