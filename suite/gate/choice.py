"""Choosing a case's baseline: a file, else the other version, else a promoted run."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, field, replace
from pathlib import Path

from suite.checks import baselines, policy
from suite.checks.common import complete
from suite.errors import CannotJudgeError, UsageError
from suite.gate import miniature, verify
from suite.gate.version import Machine, Version
from suite.runtime.launch import interrupt
from suite.schema.baseline import MOVED, Baseline
from suite.schema.case import Case
from suite.schema.record import Absence, Record, Timed
from suite.schema.verdict import Origin
from suite.store import baseline_files, promotions
from suite.store.tracker import Tracker


@dataclass(frozen=True)
class Sources:
    """A case, and all that it may be compared with."""

    ours: Version
    other: Version | Absence | None
    """The other version, or why it lacks this case, if one was asked for."""
    other_case: Case | None
    """As the other version composed it, with its own policy."""
    entries: list[baseline_files.Entry]
    promoted: bool
    typed: tuple[str, ...]
    """The keys of the policy that were typed."""
    own_limits: policy.Policy = field(default_factory=dict)
    """Where the case's own policy has given way to the one that was agreed."""

    @property
    def runnable_other(self) -> Version | None:
        other = self.other
        return other if isinstance(other, Version) and not other.inspected.unsupported and not other.failure else None

    def agreed_policy(self) -> policy.Policy | None:
        """The other version's, or that of a baseline file which this change brings. A new case has only its own."""
        absence = self._other_absence()
        if self.other_case is None or (absence and absence.new):
            return None
        theirs, file = policy.of(self.other_case, (*policy.DEFAULTS, *policy.LOCAL)), self._file()
        return theirs | file.limits if file and file.origin.note == MOVED else theirs

    def noted_in(self, record: Record) -> Record:
        return replace(record, other_limits=self.agreed_policy(), own_limits=self.own_limits, typed=self.typed)

    def choose(self, record: Record, machine: Machine, tracker: Tracker) -> tuple[Record, Baseline | None]:
        """The record says why there is no baseline, and why the other version was not compared with."""
        if file := self._file():
            # A slowdown that a file states is accepted by the change that brings the file, and by no later one.
            accepted = file.slowdown.ratio if file.slowdown and file.origin.note == MOVED else 1.0
            return replace(record, timed=Timed(accepted=accepted)), file
        other = self._other_absence() or self._from_other(record, machine)
        if isinstance(other, Baseline):
            return record, other
        record = replace(record, other_absence=other, absence=other or Absence("the store cannot be reached"))
        with contextlib.suppress(CannotJudgeError):  # the sweep reports the store's failure
            if baseline := self._promoted(tracker):
                return replace(record, absence=other or Absence()), baseline
            record = replace(record, absence=other or self._nearest(tracker))
        return record, None

    def any_exists(self, tracker: Tracker) -> bool:
        return bool(self.runnable_other or self._file() or self._promoted(tracker))

    def _other_absence(self) -> Absence | None:
        other = self.other
        if isinstance(other, Version):
            return Absence.in_other(other.inspected.unsupported) if other.inspected.unsupported else None
        return other

    def _from_other(self, ours: Record, machine: Machine) -> Baseline | Absence | None:
        other, case = self.other, self.ours.case
        if not isinstance(other, Version):
            return None
        record, finished = verify.verified(other, machine)
        record = verify.with_perturbed_runs(record, finished, machine)
        if finished and case.is_script and not miniature.is_wrong(ours):  # through as many epochs as ours
            record = replace(record, case=policy.applied(record.case, policy.of(case, ["verify.epochs"])))
            record, _ = miniature.followed(record, finished, machine.doing(machine.purpose, "other-miniature-"))
        interrupt.check()
        if not complete(record):
            cause = record.failure.message if record.failure else "steps are missing"
            return Absence(f"the other version did not finish: {cause}")
        name = " under ".join(filter(None, [case.against, case.against_python]))
        return baselines.baseline(record, Origin("version", name, other.case.tree.commit))

    def _nearest(self, tracker: Tracker) -> Absence:
        settings = self.ours.settings
        repository = tracker.do(lambda store: store.repository(self.ours.case.tree.workdir))
        if self.promoted and (why := tracker.do(lambda store: promotions.why_none(store, settings, repository))):
            return Absence(why)
        known = [(entry.path.name, entry.settings) for entry in self.entries]
        known += tracker.do(lambda store: list(promotions.known_settings(store, repository)))
        return baselines.absence(settings, known)

    def _promoted(self, tracker: Tracker) -> Baseline | None:
        ours, workdir = self.ours, self.ours.case.tree.workdir
        if not self.promoted:
            return None
        return tracker.do(
            lambda store: promotions.choose(store, ours.settings, ours.hardware, store.repository(workdir))
        )

    def _file(self) -> Baseline | None:
        """The one that matches, with a note if this change brings it."""
        if not (path := baseline_files.match(self.entries, self.ours.settings, self.ours.hardware)):
            return None
        baseline, root = baseline_files.read(path), Path(self.ours.case.tree.root)
        if self.other_case is None:
            return baseline
        if path.is_relative_to(root) and self.ours.case.against:
            moved = _read_if_possible(self.other_case.tree.root / path.relative_to(root)) != baseline
        else:
            moved = bool(baseline.slowdown and baseline.slowdown.against == self.other_case.tree.commit)
        return replace(baseline, origin=replace(baseline.origin, note=MOVED)) if moved else baseline


def _read_if_possible(path: Path) -> Baseline | None:
    with contextlib.suppress(UsageError):
        return baseline_files.read(path)
    return None
