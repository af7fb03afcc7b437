"""Launches that are only timed. Ranks take a step when it is their turn, and otherwise sleep."""

from __future__ import annotations

import contextlib
import statistics
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace

from suite.checks import step_time, straggler
from suite.errors import CannotJudgeError
from suite.gate.version import Machine, Version
from suite.runtime.launch import interrupt
from suite.runtime.launch.claims import Claims
from suite.runtime.launch.recorder import Recorder
from suite.schema.baseline import Baseline
from suite.schema.messages import Mode, Turn
from suite.schema.record import Launched, Rank, Record, Timed
from suite.store.tracker import Tracker

ROUND = 10
"""A pair is timed for a multiple of this many steps, so that a stall at every tenth has its true share."""
PAIRS_IN_BUDGET = 40
"""Fresh launches are the evidence, so a slow model gets fewer steps in each rather than fewer launches."""
STORED_LAUNCHES, STORED_SECONDS = 3, 0.3


class TimingError(Exception):
    pass


class CrowdedError(TimingError):
    """A device had no room."""


@dataclass(frozen=True)
class Timer:
    machine: Machine
    claims: Claims
    tracker: Tracker
    cases: int
    """In the sweep, whose allowance for false alarms they share."""

    def timed(self, record: Record, baseline: Baseline | None, ours: Version, other: Version | None) -> Record:
        """Beside the other version, or else against a baseline from this hardware. A slow rank is then confirmed."""
        comparable = baseline is not None and baseline.hardware == record.hardware
        suspect = None if straggler.obstacle(record) else straggler.suspect(record.ranks, baseline)
        if not (other or comparable or suspect):
            return record
        recent, verified = list[float](), list[float]()
        with contextlib.suppress(CannotJudgeError):
            # This also waits for earlier uploads, which would take a core from the timed steps.
            recent, verified = self.tracker.do(lambda store: store.recent_step_times(record))
        stands_in = baseline and comparable and not other and step_time.stands_in(baseline)
        recent = verified if stands_in and len(recent) < step_time.ENOUGH_RUNS else recent
        record = replace(record, timed=replace(record.timed, recent=recent, cases=self.cases))
        if baseline and stands_in and not step_time.could_fail(record, baseline):
            record = replace(record, timed=replace(record.timed, spared=True))
            if not suspect:
                return record
        ours, machine = replace(ours, case=record.case), self.machine
        with self.claims.cores(alone=True):
            if other:
                record = replace(record, timed=paired(ours, other, machine, record.timed))
            elif baseline and comparable and not record.timed.spared:
                record = replace(record, timed=stored(ours, machine, record, baseline))
            return replace(record, reruns=reruns(ours, machine, suspect.rank, baseline)) if suspect else record


class Stepper:
    def __init__(self, version: Version, machine: Machine, mode: Mode) -> None:
        task = version.task(mode)
        self._recorder = Recorder(task)
        self.launch = machine.launch(task, ["rank"], self._recorder)

    def wait(self) -> None:
        self.launch.run(until=lambda: self._recorder.waiting == len(self.launch.ranks))
        interrupt.check()
        if self.launch.failure:
            kind = CrowdedError if self.launch.crowded else TimingError
            raise kind(f"a timed launch failed: {self.launch.failure.message}")

    def step(self) -> Launched | None:
        """None once the launch has taken all its steps."""
        if self.launch.over:
            return None
        self._recorder.waiting = 0
        for rank in self.launch.ranks:
            self.launch.send(rank, Turn())
        self.wait()
        last = [steps[-1] for steps in self._recorder.steps]
        return Launched(max(step.seconds for step in last), sum(step.queued for step in last))

    def ranks(self) -> list[Rank]:
        return self._recorder.ranks(self.launch)


@contextlib.contextmanager
def started(versions: list[Version], machine: Machine, mode: Mode = "timed") -> Iterator[list[Stepper]]:
    with contextlib.ExitStack() as stack:
        steppers = [Stepper(version, machine, mode) for version in versions]
        for stepper in steppers:
            stack.enter_context(stepper.launch)
        for stepper in steppers:
            stepper.wait()
        yield steppers


def take_turns(versions: list[Version], machine: Machine, seconds: float, unit: int = ROUND) -> list[list[Launched]]:
    """Each version's steps after the warm-up. They alternate ABBA, so that neither always follows the other."""
    timing = versions[0].case.timing
    taken: list[list[Launched]] = [[] for _ in versions]
    with started(versions, machine) as steppers:
        order, spent = list(zip(steppers, taken, strict=True)), 0.0
        while (len(taken[0]) - timing.warmup) % unit or len(taken[0]) <= timing.warmup or spent < seconds:
            steps = [stepper.step() for stepper, _ in order]
            if None in steps:
                break
            for step, (_, own) in zip(filter(None, steps), order, strict=True):
                own.append(step)
                spent += step.seconds if len(own) > timing.warmup else 0
            order.reverse()
    # A script may end before its warm-up does.
    return [steps[min(timing.warmup, len(steps) // 2) :] for steps in taken]


def _typical(steps: list[Launched]) -> Launched:
    return Launched(statistics.median(step.seconds for step in steps), statistics.median(step.queued for step in steps))


def pair(ours: Version, theirs: Version, machine: Machine, number: int) -> tuple[step_time.PairedSteps, Launched]:
    """One fresh pair of launches: their step times, and our typical one. Odd pairs start in the other order."""
    flip = -1 if number % 2 else 1
    versions, seconds = [ours, theirs][::flip], ours.case.timing.budget / PAIRS_IN_BUDGET
    if ours.case.timing.concurrent and not machine.thrift.takes_turns:
        try:
            new, old = take_turns(versions, machine, seconds)[::flip]
        except CrowdedError:
            machine.thrift.takes_turns = True
            return pair(ours, theirs, machine, number)
    else:
        new, old = [take_turns([version], machine, seconds / 2)[0] for version in versions][::flip]
    return [(a.seconds, b.seconds) for a, b in zip(new, old, strict=False)], _typical(new)


def paired(ours: Version, theirs: Version, machine: Machine, timed: Timed) -> Timed:
    """Add pairs until the interval decides or the budget ends."""
    timing, pairs, launches = ours.case.timing, [], []
    limit, since = (1 + timing.threshold) * timed.accepted, time.monotonic()
    for number in range(step_time.LOOKS[-1]):
        try:
            steps, launched = pair(ours, theirs, machine, number)
        except TimingError as error:
            return replace(timed, problem=str(error))
        pairs.append(steps)
        launches.append(launched)
        if step_time.settled(pairs, timed.cases, limit, (time.monotonic() - since) / timing.budget):
            break
    return replace(timed, ratios=step_time.of_pairs(pairs), launches=launches, against=theirs.case.tree.commit)


def stored(version: Version, machine: Machine, record: Record, baseline: Baseline) -> Timed:
    """One launch, and more only to confirm a failure."""
    timed = record.timed
    for _ in range(STORED_LAUNCHES):
        try:
            (steps,) = take_turns([version], machine, STORED_SECONDS, unit=1)  # only their median is kept
        except TimingError as error:
            return replace(timed, problem=str(error))
        timed = replace(timed, launches=[*timed.launches, _typical(steps)])
        if step_time.check(replace(record, timed=timed), baseline)[0].status != "fail":
            break
    return timed


def reruns(version: Version, machine: Machine, suspect: int, baseline: Baseline | None) -> list[list[Rank]]:
    """The same steps with nothing else running, for as long as the suspect stays slow."""
    found = []
    with contextlib.suppress(TimingError):
        for _ in range(straggler.RERUNS):
            with started([version], machine, "profiled") as (stepper,):
                while stepper.step():
                    pass
            found.append(stepper.ranks())
            delay = straggler.suspect(found[-1], baseline)
            if delay is None or delay.rank != suspect:
                break
    return found
