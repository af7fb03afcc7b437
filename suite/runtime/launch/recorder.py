"""Turns a launch's messages into a record, keeping digests only as long as it must."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace
from typing import IO, Any

from suite.checks import evaluation
from suite.checks.limits import Tolerance
from suite.checks.retention import Retention
from suite.redaction import redacted
from suite.runtime.launch.envelopes import Envelopes
from suite.runtime.launch.launch import Launch
from suite.runtime.launch.logbook import Logbook
from suite.runtime.launch.worker import Worker
from suite.schema.case import fingerprint
from suite.schema.course import Course
from suite.schema.evaluation import Evaluation
from suite.schema.habits import Conduct
from suite.schema.messages import (
    Afterwards,
    Called,
    Checked,
    Checkpoint,
    Compared,
    Digests,
    Lost,
    Marked,
    Patched,
    PerturbedStep,
    Progress,
    Task,
    Tick,
    Turn,
)
from suite.schema.record import BEFORE_TRAINING, Build, Divergence, Note, Rank, Record, Rewrite, Step, Trace
from suite.trace.mesh import Position

MOST_EVALUATIONS = 1000


class Recorder:
    def __init__(self, task: Task, metrics: IO[str] | None = None) -> None:
        """A long run's `metrics` are written as they arrive."""
        self._task, ranks = task, range(task.case.world_size)
        self.steps: list[list[Step]] = [[] for _ in ranks]
        self.checkpoints: dict[int, bytes] = {}
        self.lost: dict[int, list[tuple[str, str]]] = {}
        self.digests: defaultdict[int, dict[int, Digests]] = defaultdict(dict)
        """By step and rank: those not yet complete, and those that `resume` needs."""
        self.marks: list[list[Marked]] = [[] for _ in ranks]
        """A script's, by rank and update, for `resume`."""
        self.waiting = 0
        """Timed ranks that wait for their turn."""
        self._positions = [Position() for _ in ranks]
        self._courses = [Course() for _ in ranks]
        self._conducts = [Conduct() for _ in ranks]
        self._step_digests: list[str] = []
        self._folded = self._drew = False
        self._divergences: list[Divergence] = []
        self._replicated = self._compared = self._streamed = 0
        self._comparisons = Retention(Tolerance(task.case.precision, task.setup.arithmetic))
        self.envelopes = Envelopes()
        self._notes: dict[Note, None] = {}
        self._patches: dict[str, list[str]] = {}
        self._evaluations: list[Evaluation] = []
        self._called: set[str] = set()
        self._rewrites: dict[str, Rewrite] = {}
        self._logbook = Logbook(task.case, metrics) if task.is_long else None
        self._last_digested = BEFORE_TRAINING

    def __call__(self, worker: Worker, message: Any) -> None:
        match message:
            case Tick() if self._logbook:
                self._logbook.tick(worker.rank, message)
                if message.step >= self._task.case.detailed_steps:
                    worker.position = Progress(message.step + 1, -1)
            case Checked() if self._logbook:
                self._logbook.checked(worker.rank, message)
            case Afterwards() if self._logbook:
                self._logbook.ranks[worker.rank].afterwards = message.numbers
            case Step():
                self.steps[worker.rank].append(message)
            case Course():
                self._courses[worker.rank] = message
            case Conduct():
                self._conducts[worker.rank] = message
            case Turn():
                self.waiting += 1
            case Digests():
                self._add_digests(worker.rank, message)
            case Compared():
                self._comparisons.add(message.step, message.comparisons)
                self._compared += message.step is not None
                self._streamed += message.streamed
                if message.sketches:  # what follows the last step counts as part of it
                    step = self._taken() - 1 if message.step is None else message.step
                    self.envelopes.sketches.setdefault(step, {}).update(message.sketches)
            case PerturbedStep():
                self.envelopes.add(message)
            case Note():
                self._notes[message] = None
            case Evaluation() if len(self._evaluations) < MOST_EVALUATIONS:
                self._evaluations.append(message.renamed(redacted))  # a rank does not know every secret
            case Patched():
                self._patches |= message.targets
            case Called():
                self._called.add(message.shim)
            case Rewrite():
                self._rewrites.setdefault(message.option, message)
            case Marked():
                self.marks[worker.rank].append(message)
            case Lost():
                self.lost[worker.rank] = message.tensors
            case Checkpoint():
                self.checkpoints[worker.rank] = message.content

    def _add_digests(self, rank: int, digests: Digests) -> None:
        case, by_rank = self._task.case, self.digests[digests.step]
        self._positions[rank], by_rank[rank] = digests.position, digests
        if len(by_rank) < case.world_size:
            return
        holders: defaultdict[tuple[str, str, str], defaultdict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
        for number in range(case.world_size):
            for (kind, name), (part, value) in by_rank[number].tensors.items():
                if part is not None:
                    holders[kind, name, part][value].append(number)
        since, self._last_digested = self._last_digested + 1, digests.step
        for (kind, name, _), groups in holders.items():
            self._replicated += sum(map(len, groups.values())) > 1
            if len(groups) > 1 and len(self._divergences) < 10_000:
                ordered = sorted(map(tuple, groups.values()), key=len, reverse=True)
                interval = since if self._logbook and since < digests.step else None
                self._divergences.append(Divergence(digests.step, kind, name, tuple(ordered), interval))
        if digests.step >= 0:
            ranks = [by_rank[number] for number in range(case.world_size)]
            self._folded |= any(each.folded for each in ranks)
            self._drew |= any(each.drew for each in ranks)
            # Without names, so that renaming a layer is no change.
            digest = fingerprint([sorted(d for _, d in each.tensors.values()) for each in ranks])
            if self._logbook and digests.step >= case.detailed_steps:
                self._logbook.digest = digest
            else:
                self._step_digests.append(digest)
        if not (case.verify.resume and digests.step >= case.resume_step):
            del self.digests[digests.step]

    def _taken(self) -> int:
        return max(1, *([log.taken for log in self._logbook.ranks] if self._logbook else map(len, self.steps)))

    def ranks(self, launch: Launch | None) -> list[Rank]:
        finished = {each.rank for each in launch.ranks if each.ended and not each.ended.error} if launch else set()
        ranks = [Rank(self._positions[n], steps, n in finished, self._courses[n]) for n, steps in enumerate(self.steps)]
        ranks = [replace(rank, conduct=conduct) for rank, conduct in zip(ranks, self._conducts, strict=True)]
        return self._logbook.completed(ranks) if self._logbook else ranks

    def record(self, launch: Launch | None, build: Build, settings: dict[str, Any]) -> Record:
        """With no launch, of one that is still going on."""
        setup = self._task.setup
        if setup.traits.shims_on_offer:
            setup = replace(setup, shims=tuple(filter(self._called.__contains__, setup.shims)))
        case = self._task.case
        if case.to_end or (setup.shortening and launch and not launch.failure):  # a miniature may end by itself
            case = replace(case, steps=self._taken())
        record = Record(
            case,
            build,
            setup,
            settings,
            self.ranks(launch),
            launch.failure if launch else None,
            comparisons=self._comparisons.kept,
            compared_steps=self._compared,
            divergences=self._divergences,
            replicated=self._replicated,
            notes=list(self._notes),
            patches=self._patches,
            rewrites=list(self._rewrites.values()),
            single_losses=self.envelopes.single_losses(),
            streamed=self._streamed,
            evaluations=self._evaluations,
        )
        return replace(record, trace=self._trace(record))

    def _trace(self, record: Record) -> Trace:
        losses = {n: [step.loss for step in steps if step.loss is not None] for n, steps in enumerate(self.steps)}
        envelope, summaries = self.envelopes.of_losses(record), self.envelopes.summaries(record)
        reported = {rank: values for rank, values in losses.items() if values}
        inputs = {number: [step.inputs[:8] for step in steps] for number, steps in enumerate(self.steps)}
        printed = evaluation.printed(record)
        trace = Trace(self._step_digests, reported, envelope, summaries, inputs, printed=printed)
        trace = self._logbook.traced(trace) if self._logbook else trace
        return replace(
            trace, hashing="folded" if self._folded else "whole", masks="recorded" if self._drew else "seeded"
        )
