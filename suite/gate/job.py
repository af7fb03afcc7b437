"""One case from launch to result, as a list of stages. A job never raises: it always leaves a result in its folder."""

from __future__ import annotations

import contextlib
import functools
import threading
import time
import traceback
from collections.abc import Sequence
from concurrent import futures
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import IO, Any

from suite.checks import baselines, outcome, policy
from suite.checks.common import complete
from suite.checks.drift import packing
from suite.errors import CannotJudgeError, UnsupportedError, UsageError
from suite.gate import alike, diagnosis, long_runs, miniature, noise, repeats, resume, timing, verify, wider, writes
from suite.gate.choice import Sources
from suite.gate.version import Machine, Onlooker
from suite.redaction import redacted
from suite.runtime.launch import interrupt
from suite.runtime.launch.claims import Claims
from suite.runtime.launch.servers import Servers
from suite.schema import storage
from suite.schema.baseline import Baseline
from suite.schema.case import Case
from suite.schema.record import Effect, Failure, Note, Record
from suite.schema.results import CaseFolder, Result
from suite.schema.verdict import CaseVerdict, Outcome
from suite.store.tracker import Tracker


@dataclass(frozen=True)
class Job:
    sources: Sources
    config: str
    folder: CaseFolder
    variant: str
    command: str
    """Shows the same result."""
    cases: int
    """In its sweep."""

    @property
    def case(self) -> Case:
        return self.sources.ours.case

    def verdict(self, status: Outcome, **fields: Any) -> CaseVerdict:
        return replace(CaseVerdict.of(self.case), status=status, command=self.command, variant=self.variant, **fields)


@dataclass(frozen=True)
class Overlap:
    """Ties a job to its neighbours in a sweep."""

    trained: threading.Event = field(default_factory=threading.Event)
    """Its verified launch's ranks have gone."""
    earlier: Sequence[Future[None]] = ()

    def wait_for_earlier(self) -> None:
        futures.wait(self.earlier)


def run(job: Job, servers: Servers, tracker: Tracker, onlooker: Onlooker | None, overlap: Overlap) -> None:
    started = time.time()
    try:
        job.folder.path.mkdir(parents=True, exist_ok=True)
        storage.write_text(job.folder.config, job.config)
        interrupt.check()
        servers.forget_dead()
        if unsupported := job.sources.ours.inspected.unsupported:
            raise UnsupportedError(unsupported)
        claims, visible = Claims(job.folder.path.parent), job.sources.ours.build.devices(job.case.device)
        with (
            claims.devices(job.case.device, visible, job.case.devices_wanted(len(visible))) as devices,
            writes.kept_apart(job.case, job.folder.path.parents[1]) as sandboxes,
            long_runs.metrics_file(job.case, job.folder) as metrics,
        ):
            machine = Machine(servers, devices, sandboxes, job.folder.save_log, onlooker)
            result = Stages(job, machine, tracker, claims, overlap).run(metrics)
    except UnsupportedError as error:
        verdict = job.verdict("unsupported", reason=str(error))
        lost = f"{verdict.title} has a baseline, and is now unsupported."
        result = Result(verdict, problem=lost if job.sources.any_exists(tracker) else "")
    except Exception as error:
        result = Result(job.verdict("error", reason=_why(job, error)), isinstance(error, interrupt.Interrupted))
    with contextlib.suppress(OSError):  # the sweep reports a case that left no result
        job.folder.save(replace(result, started=started, ended=time.time()))


class Stages:
    """Each stage takes the record so far, and gives it back with what it has measured."""

    def __init__(self, job: Job, machine: Machine, tracker: Tracker, claims: Claims, overlap: Overlap) -> None:
        self._job, self._machine, self._tracker = job, machine, tracker
        self._claims, self._overlap = claims, overlap
        self._ours, self._other = job.sources.ours, job.sources.runnable_other
        self._verified: verify.Finished | None = None
        self._miniature: verify.Finished | None = None
        self._baseline: Baseline | None = None

    def run(self, metrics: IO[str] | None) -> Result:
        record = self._verify(metrics)
        self._overlap.trained.set()  # even if its ranks failed
        self._job.folder.save(replace(record, stopped="The job did not finish."))  # kept, whatever happens next
        verifying = self._align, self._widen, self._follow, self._resume
        comparing = self._choose_baseline, self._perturb, self._repeat, self._stir, self._perturb_whole
        stages = *verifying, *comparing, self._time
        for stage in (*stages, self._diagnose):
            try:
                interrupt.check()
                with self._claims.cores(alone=False) if stage != self._time else contextlib.nullcontext():
                    measured = stage(record)
                interrupt.check()  # a stage that was cut short has measured nothing
                record = measured
            except UnsupportedError:
                raise
            except Exception as error:
                record = self._stopped(record, _why(self._job, error), compared=stage not in stages[:-1])
                break
        return self._result(writes.recorded(record, self._machine.sandboxes))

    def _verify(self, metrics: IO[str] | None) -> Record:
        """Train on the ranks, while the reference repeats each step."""
        launch = functools.partial(long_runs.verified, metrics=metrics) if metrics else verify.verified
        machine = replace(self._machine.doing("verifying", logs=""), on_trained=self._overlap.trained.set)
        with self._claims.cores(alone=False):
            record, self._verified = launch(self._ours, machine)
        self._ours = replace(self._ours, case=record.case) if record.case.to_end else self._ours
        _require_supported(record.failure)
        return self._job.sources.noted_in(record)

    def _resume(self, record: Record) -> Record:
        """Start again from a checkpoint, under `verify.resume`."""
        record = resume.resumed(
            record, self._verified, self._miniature, self._machine.doing("resuming", logs="resumed-")
        )
        _require_supported(record.resumed.failure if record.resumed else None)
        return record

    def _align(self, record: Record) -> Record:
        """Launch with ranks that collate alike, if a global batch is needed and theirs could not be joined."""
        return alike.settle(record, self._ours, self._machine.doing("verifying with batches that join", "alike-"))

    def _widen(self, record: Record) -> Record:
        """Launch in a wider precision, if rounding could hide a fault."""
        return wider.settle(record, alike.version(record, self._ours), self._machine)

    def _follow(self, record: Record) -> Record:
        """Launch a script in miniature, through its later epochs."""
        machine = self._machine.doing("following its epochs", logs="miniature-")
        if self._verified:
            record, self._miniature = miniature.followed(record, self._verified, machine)
        return record

    def _choose_baseline(self, record: Record) -> Record:
        """A file, the other version, or a promoted run. The report draws its curve beside an unfinished run's too."""
        if not record.by_step():
            return record
        machine = self._machine.doing("running the other version", logs="other-")
        record, self._baseline = self._job.sources.choose(record, machine, self._tracker)
        return policy.held_to(record, self._baseline)

    def _perturb(self, record: Record) -> Record:
        """Measure how far rounding alone moves the run, unless an identical baseline already has."""
        machine = self._machine.doing("training the perturbed runs", logs="")
        return baselines.borrowed(record, self._baseline) or verify.with_perturbed_runs(record, self._verified, machine)

    def _repeat(self, record: Record) -> Record:
        """Launch again, to tell a change from code that never gives the same numbers twice."""
        machine = self._machine.doing("checking that it repeats itself")
        is_long = record.trace.curve or (self._baseline and self._baseline.trace.curve)
        settle = long_runs.repeated if is_long else repeats.settle
        for each in settle, repeats.settle_miniature:
            record, self._baseline = each(record, self._baseline, self._ours, self._other, machine)
        return record

    def _stir(self, record: Record) -> Record:
        """Find the tensors of a script that rounding alone moves beyond their limits, if that has to be known."""
        machine = self._machine.doing("measuring its rounding")
        if self._baseline is None:
            return noise.of_first_baseline(record, self._ours, machine)
        self._baseline = noise.of_baseline(record, self._baseline, self._ours, self._other, machine)
        return record

    def _perturb_whole(self, record: Record) -> Record:
        """Measure how far rounding alone moves a long run's curve, if that has to be known."""
        machine = self._machine.doing("training whole runs that round differently")
        record, self._baseline = long_runs.with_spread(record, self._baseline, self._ours, self._other, machine)
        return record

    def _time(self, record: Record) -> Record:
        """Make launches that are only timed, with the machine to themselves."""
        if not record.case.timing.enabled or outcome.objection(record):
            return record
        timer = timing.Timer(self._machine.doing("timing"), self._cores, self._tracker, self._job.cases)
        return timer.timed(record, self._baseline, self._ours, self._other)

    def _cores(self, alone: bool) -> contextlib.AbstractContextManager[None]:
        if alone:
            self._overlap.wait_for_earlier()  # or later jobs would be shut out while an earlier one leaves a core idle
            with contextlib.suppress(CannotJudgeError):
                self._tracker.do(lambda store: None)  # after their uploads, which take one
        return self._claims.cores(alone)

    def _diagnose(self, record: Record) -> Record:
        """Repeat the first red step, to find the first layer and operator that differ."""
        machine = self._machine.doing("finding the first layer that differs")
        return diagnosis.diagnosed(record, self._baseline, self._ours, self._other, machine, self._job.folder.path)

    def _stopped(self, record: Record, why: str, compared: bool) -> Record:
        """The checks that had finished still count. Until the launches that follow it, `drift` has not."""
        notes = [] if compared or not complete(record) else [Note(Effect.UNVERIFIED, why, ("drift",))]
        return replace(record, stopped=why, notes=[*record.notes, *notes])

    def _result(self, record: Record) -> Result:
        job, baseline = self._job, self._baseline
        job.folder.save(record)
        if baseline:  # packing rounds, and only a promoted run's exact numbers can be had again
            job.folder.save(packing.pack(baseline) if baseline.origin.source == "run" else baseline)
        verdict = replace(outcome.decide(record, baseline), command=job.command, variant=job.variant)
        first = verdict.status == "pass" and baseline is None and job.case.baseline.missing == "record"
        return Result(verdict, killed=bool(record.stopped and interrupt.reason()), promote=first)


def _require_supported(failure: Failure | None) -> None:
    if failure and failure.kind == "unsupported":
        raise UnsupportedError(failure.message)


def _why(job: Job, error: Exception) -> str:
    """Call it while the error is being handled."""
    if isinstance(error, CannotJudgeError | UsageError | OSError):
        return str(error)
    with contextlib.suppress(OSError):
        job.folder.save_log("suite", redacted(traceback.format_exc()))
    return redacted(f"A fault in the suite itself: {error!r}. See {job.folder.path / 'logs' / 'suite.log'}.")
