"""One case from launch to result. A job never raises: whatever happens, it leaves a result in its folder."""

from __future__ import annotations

import contextlib
import re
import shlex
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from suite import checks
from suite.checks import baselines, coverage, drift, loosened, straggler
from suite.checks.common import complete
from suite.checks.drift import packing
from suite.errors import CannotJudgeError, UsageError
from suite.gate import diagnosis, float64, repeats, timing, verify, writes
from suite.gate.choice import Choice, Sources
from suite.gate.version import Machine
from suite.runtime.launch import interrupt
from suite.runtime.launch.claims import Claims
from suite.runtime.launch.servers import Servers
from suite.runtime.sandbox.keeper import Sandboxes
from suite.schema import storage
from suite.schema.baseline import Absence, Baseline
from suite.schema.case import Case
from suite.schema.record import Effect, Record, Timed
from suite.schema.results import CaseFolder, Result
from suite.schema.verdict import CaseVerdict, Outcome
from suite.store import location
from suite.store.tracker import Tracker

NOT_REPRODUCING = re.compile(r"[+~]*(out|baseline\.missing|hydra[^=]*)=")
OnVerified = Callable[[], None]


@dataclass(frozen=True)
class Job:
    sources: Sources
    config: str
    folder: CaseFolder
    missing: str
    """What a missing baseline means: error, record or ignore."""
    variant: str
    arguments: list[str]
    """Those with which `suite run` shows the same result."""
    cases: int

    @property
    def case(self) -> Case:
        return self.sources.ours.case

    def verdict(self, status: Outcome, **fields: Any) -> CaseVerdict:
        return replace(blank_verdict(self.case, self.arguments), status=status, variant=self.variant, **fields)


def blank_verdict(case: Case, arguments: list[str]) -> CaseVerdict:
    typed = [each for each in arguments or case.overrides if not NOT_REPRODUCING.match(each)]
    command = shlex.join(["suite", "run", *typed])
    return CaseVerdict(case.model.name, case.strategy.name, case.world_size, case.device, "error", command)


def judged(blank: CaseVerdict, record: Record, baseline: Baseline | None, absence: Absence = Absence()) -> CaseVerdict:
    findings = checks.judge(record, baseline, absence)
    status, reason = checks.outcome(findings)
    notes = [
        *record.setup.notes,
        *(note.text for note in record.notes if note.effect is Effect.REMARK and not note.checks),
    ]
    notes += [] if record.setup.reference.dropout else ["Verified with any dropout off."]
    warnings = coverage.warnings(record, baseline, findings)
    return replace(
        blank,
        status=status,
        reason=reason,
        findings=findings,
        notes=[*notes, *loosened.notes(record, warnings)],
        unchecked=coverage.unchecked(findings),
        warnings=warnings,
        shims=list(record.setup.shims),
        baseline=baseline.origin if baseline else None,
        loss_gap=checks.loss_gap(record),
    )


def run(
    job: Job,
    servers: Servers,
    tracker: Tracker,
    on_step: verify.OnStep = lambda step: None,
    on_verified: OnVerified = lambda: None,
) -> None:
    started = time.time()
    try:
        job.folder.path.mkdir(parents=True, exist_ok=True)
        storage.write_text(job.folder.config, job.config)
        interrupt.check()
        servers.forget_dead()
        if unsupported := job.sources.ours.inspected.unsupported:
            result = _unsupported(job, tracker, unsupported)
        else:
            result = _train(job, servers, tracker, on_step, on_verified)
    except interrupt.Interrupted as error:
        result = Result(job.verdict("error", reason=str(error)), killed=True)
    except (CannotJudgeError, UsageError, OSError) as error:
        result = Result(job.verdict("error", reason=str(error)))
    except Exception as error:
        with contextlib.suppress(OSError):
            job.folder.save_log("suite", location.redacted(traceback.format_exc()))
        reason = f"A fault in the suite itself: {error!r}. See {job.folder.path / 'logs' / 'suite.log'}."
        result = Result(job.verdict("error", reason=location.redacted(reason)))
    with contextlib.suppress(OSError):  # the sweep reports a case that left no result
        job.folder.save(replace(result, started=started, ended=time.time()))


def _unsupported(job: Job, tracker: Tracker, reason: str) -> Result:
    verdict = job.verdict("unsupported", reason=reason)
    lost = job.sources.any_exists(tracker)
    return Result(verdict, problem=f"{verdict.title} has a baseline, and is now unsupported." if lost else "")


def _train(job: Job, servers: Servers, tracker: Tracker, on_step: verify.OnStep, on_verified: OnVerified) -> Result:
    ours, claims = job.sources.ours, Claims(job.folder.path.parent)
    kind, visible = job.case.device, ours.build.devices(job.case.device)
    choice = Choice()
    with (
        claims.devices(kind, visible, job.case.devices_wanted(len(visible))) as devices,
        writes.kept_apart(job.case, job.folder.path.parents[1]) as sandboxes,
    ):
        machine = Machine(servers, devices, sandboxes)
        with claims.cores(alone=False):
            record, add_perturbed = verify.before_perturbed(ours, machine, job.folder.save_log, on_step)
        on_verified()
        other = job.sources.runnable_other
        theirs = job.sources.other_case
        record = replace(record, other_limits=loosened.switches(theirs) if theirs else None)
        for failure in record.failure, record.resumed.failure if record.resumed else None:
            if failure and failure.kind == "unsupported":
                return _unsupported(job, tracker, failure.message)
        job.folder.save(record)  # kept, whatever happens next
        if complete(record):
            with claims.cores(alone=False):
                record = float64.settle(record, ours, machine, job.folder.save_log)
                choice = job.sources.choose(machine, tracker, job.folder.save_log)
                record = repeats.unfolded(record, choice.baseline, ours, machine)
                record = add_perturbed(record, choice.baseline)
                record, baseline = repeats.settle(
                    record, choice.baseline, ours, other, machine, job.missing != "ignore"
                )
                choice = replace(choice, baseline=baseline)
            if job.case.timing.enabled and baselines.objection(record) is None:
                record = _time(job, record, choice, machine, tracker, claims)
            job.folder.save(record)
        elif record.by_step() and record.failure and record.failure.kind != "killed":
            # No check reads it, but the report draws the baseline's curve beside the steps that were taken.
            with claims.cores(alone=False), contextlib.suppress(CannotJudgeError, UsageError):
                choice = job.sources.choose(machine, tracker, job.folder.save_log)
        with claims.cores(alone=False):
            record = diagnosis.diagnosed(record, choice.baseline, ours, other, machine, job.folder.save_log)
        if record.diagnosis:
            job.folder.save(record)
    if choice.baseline:
        job.folder.save(packing.pack(choice.baseline))
    return _result(job, record, choice, sandboxes)


def _time(job: Job, record: Record, choice: Choice, machine: Machine, tracker: Tracker, claims: Claims) -> Record:
    ours, other, baseline = job.sources.ours, job.sources.runnable_other, choice.baseline
    comparable = baseline is not None and baseline.hardware == record.hardware
    suspect = None if straggler.obstacle(record) else straggler.suspect(record.ranks)
    if not (other or comparable or suspect):
        return record
    recent: list[float] = []
    with contextlib.suppress(CannotJudgeError):
        # This also waits for earlier uploads, which would take a core from the timed steps.
        recent = tracker.do(lambda store: store.recent_step_times(record.key, record.hardware))
    record = replace(record, timed=Timed(recent=recent, cases=job.cases, accepted=choice.accepted))
    with claims.cores(alone=True):
        if other:
            record = replace(record, timed=timing.paired(ours, other, machine, record.timed))
        elif baseline and comparable:
            record = replace(record, timed=timing.stored(ours, machine, record, baseline))
        return replace(record, reruns=timing.reruns(ours, machine, suspect.rank)) if suspect else record


def _result(job: Job, record: Record, choice: Choice, sandboxes: Sandboxes | None) -> Result:
    verdict = judged(job.verdict("error"), record, choice.baseline, choice.absence)
    verdict = writes.reported(verdict, job.case, sandboxes)
    failures = [record.failure, record.resumed.failure if record.resumed else None]
    if any(failure and failure.kind == "killed" for failure in failures):
        return Result(verdict, killed=True)
    if verdict.status == "pass" and choice.obstacle:
        return Result(replace(verdict, status="error", reason=f"Not compared: {choice.obstacle}"))
    changed = verdict.finding("drift")
    if verdict.status == "pass" and job.missing == "error" and changed and changed.status == "inconclusive":
        reason = f"A baseline is required, and this one cannot judge the case: {changed.message}. {drift.REMEDY}"
        return Result(replace(verdict, status="error", reason=reason))
    if verdict.status != "pass" or choice.baseline or job.missing == "ignore":
        return Result(verdict)
    if job.missing == "record":
        return Result(verdict, promote=True)
    if choice.absence.new:
        return Result(verdict)
    remedy = "Promote this run with `suite baseline promote`, or pass baseline.missing=record."
    reason = f"A baseline is required, and {choice.absence.why}. {remedy}"
    return Result(replace(verdict, status="error", reason=reason))
