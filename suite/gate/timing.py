"""Launches that are only timed. Ranks take a step when it is their turn, and otherwise sleep."""

from __future__ import annotations

import contextlib
import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from suite.checks import step_time, straggler
from suite.errors import CannotJudgeError
from suite.gate.version import Machine, Version
from suite.runtime.launch import interrupt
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
StopRule = Callable[[int, float], bool]
"""Whether to stop timing a launch, after so many steps and seconds."""
Cores = Callable[[bool], contextlib.AbstractContextManager[object]]
"""Claims the machine's cores, for this job alone or not."""


class TimingError(Exception):
    pass


class CrowdedError(TimingError):
    """A device had no room."""


@dataclass(frozen=True)
class Timer:
    machine: Machine
    cores: Cores
    tracker: Tracker
    cases: int
    """In the sweep, whose allowance for false alarms they share."""

    def timed(self, record: Record, baseline: Baseline | None, ours: Version, other: Version | None) -> Record:
        """Beside the other version, or else against a baseline from this hardware. A slow rank is then confirmed."""
        ours = replace(ours, case=record.case)
        if other:
            timed = self._begun(record)
            with self.cores(True):
                record = replace(record, timed=paired(ours, other, self.machine, timed))
        elif baseline and baseline.hardware == record.hardware:
            record = replace(record, timed=self._against_stored(record, baseline, ours))
        if straggler.obstacle(record) or not (suspect := straggler.suspect(record.ranks, baseline)):
            return record
        with self.cores(True):
            return replace(record, reruns=reruns(ours, self.machine, suspect.rank, baseline))

    def _begun(self, record: Record, or_verified: bool = False) -> Timed:
        """With the step times of recent runs: their timed launches', or else if there are few, their verified ones'."""
        recent, verified = list[float](), list[float]()
        with contextlib.suppress(CannotJudgeError):
            recent, verified = self.tracker.do(lambda store: store.recent_step_times(record))
        few = len(recent) < step_time.ENOUGH_RUNS
        return replace(record.timed, recent=verified if or_verified and few else recent, cases=self.cases)

    def _against_stored(self, record: Record, baseline: Baseline, ours: Version) -> Timed:
        """One launch, and more only to confirm a failure. Where verified steps stand in, even the first is one."""
        timed = self._begun(record, or_verified=(stands_in := step_time.stands_in(baseline)))
        if stands_in and not step_time.could_fail(replace(record, timed=timed), baseline):
            return replace(timed, spared=True)
        for _ in range(STORED_LAUNCHES):
            try:
                (steps,) = take_turns([ours], self.machine, _settles_a_median, self.cores)
            except TimingError as error:
                return replace(timed, problem=str(error))
            timed = replace(timed, launches=[*timed.launches, _typical(steps)])
            if step_time.check(replace(record, timed=timed), baseline)[0].status != "fail":
                break
        return timed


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


def _rounds(steppers: list[Stepper]) -> Iterator[list[Launched]]:
    """A step of each, until one has no more. They alternate ABBA, so that neither always follows the other."""
    for flip in itertools.cycle([1, -1]):
        steps = [step for stepper in steppers[::flip] if (step := stepper.step())]
        if len(steps) < len(steppers):
            return
        yield steps[::flip]


def take_turns(
    versions: list[Version], machine: Machine, enough: StopRule, cores: Cores = contextlib.nullcontext
) -> list[list[Launched]]:
    """Each version's steps after the warm-up. Only those need the machine to themselves."""
    warmup, spent = versions[0].case.timing.warmup, 0.0
    with contextlib.ExitStack() as launches:
        with cores(False):
            rounds = _rounds(launches.enter_context(started(versions, machine)))
            taken = list(itertools.islice(rounds, warmup))
        with cores(True):
            for count, steps in enumerate(rounds, 1):
                taken.append(steps)
                spent += sum(step.seconds for step in steps)
                if enough(count, spent):
                    break
    timed = taken[min(warmup, len(taken) // 2) :]  # a script may end before its warm-up does
    return [[steps[number] for steps in timed] for number in range(len(versions))]


def _settles_a_median(steps: int, seconds: float) -> bool:
    """It differs more between launches than further steps would move it."""
    return steps >= ROUND or seconds >= STORED_SECONDS


def _whole_rounds(least: float) -> StopRule:
    return lambda steps, seconds: steps % ROUND == 0 and seconds >= least


def _typical(steps: list[Launched]) -> Launched:
    return Launched(statistics.median(step.seconds for step in steps), statistics.median(step.queued for step in steps))


def pair(ours: Version, theirs: Version, machine: Machine, number: int) -> tuple[step_time.PairedSteps, Launched]:
    """One fresh pair of launches: their step times, and our typical one. Odd pairs start in the other order."""
    flip = -1 if number % 2 else 1
    versions, seconds = [ours, theirs][::flip], ours.case.timing.budget / PAIRS_IN_BUDGET
    if ours.case.timing.concurrent and not machine.thrift.takes_turns:
        try:
            new, old = take_turns(versions, machine, _whole_rounds(seconds))[::flip]
        except CrowdedError:
            machine.thrift.takes_turns = True
            return pair(ours, theirs, machine, number)
    else:
        new, old = [take_turns([version], machine, _whole_rounds(seconds / 2))[0] for version in versions][::flip]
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
