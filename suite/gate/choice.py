"""Choosing a case's baseline: a file, else the other version, else a promoted run."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, replace
from pathlib import Path

from suite.checks import baselines
from suite.checks.common import complete
from suite.errors import CannotJudgeError, UsageError
from suite.gate.verify import SaveLog, verify
from suite.gate.version import Machine, Version
from suite.runtime.launch import interrupt
from suite.schema.baseline import MOVED, Absence, Baseline
from suite.schema.case import Case
from suite.schema.verdict import Origin
from suite.store import baseline_files, promotions
from suite.store.tracker import Tracker


@dataclass(frozen=True)
class Choice:
    baseline: Baseline | None = None
    absence: Absence = Absence()
    accepted: float = 1.0
    obstacle: str = ""
    """Why the comparison with the other version, which was asked for, could not be made."""


@dataclass(frozen=True)
class Sources:
    ours: Version
    other: Version | Absence | None
    """The other version, or why it lacks this case, if one was asked for."""
    entries: list[baseline_files.Entry]
    promoted: bool = True
    other_case: Case | None = None
    """As the other version composed it, with its own limits."""

    @property
    def runnable_other(self) -> Version | None:
        other = self.other
        return other if isinstance(other, Version) and not other.inspected.unsupported and not other.failure else None

    def choose(self, machine: Machine, tracker: Tracker, save_log: SaveLog) -> Choice:
        if path := baseline_files.match(self.entries, self.ours.settings, self.ours.hardware):
            return self._from_file(path)
        other = self._from_other(machine, save_log)
        if isinstance(other, Baseline):
            return Choice(other)
        obstacle = other.why if other and not other.new else ""
        with contextlib.suppress(CannotJudgeError):  # the sweep reports the store's failure
            if baseline := self._promoted(tracker):
                return Choice(baseline, obstacle=obstacle)
            return Choice(absence=other or self._nearest(tracker), obstacle=obstacle)
        return Choice(absence=other or Absence("the store cannot be reached"), obstacle=obstacle)

    def any_exists(self, tracker: Tracker) -> bool:
        return bool(
            self.runnable_other or baseline_files.match(self.entries, self.ours.settings, "") or self._promoted(tracker)
        )

    def _from_other(self, machine: Machine, save_log: SaveLog) -> Baseline | Absence | None:
        other, case = self.other, self.ours.case
        if not isinstance(other, Version):
            return other
        if other.inspected.unsupported:
            return Absence.in_other(other.inspected.unsupported)
        record = verify(other, machine, lambda name, text: save_log(f"other-{name}", text))
        interrupt.check()
        if not complete(record):
            cause = record.failure.message if record.failure else "steps are missing"
            return Absence(f"the other version did not finish: {cause}")
        name = " under ".join(filter(None, [case.against, case.against_python]))
        return baselines.baseline(record, Origin("version", name, other.case.tree.commit))

    def _nearest(self, tracker: Tracker) -> Absence:
        known = [(entry.path.name, entry.settings) for entry in self.entries]
        known += tracker.do(lambda store: list(promotions.known_settings(store)))
        return baselines.absence(self.ours.settings, known)

    def _promoted(self, tracker: Tracker) -> Baseline | None:
        ours = self.ours
        if not self.promoted:
            return None
        return tracker.do(lambda store: promotions.choose(store, ours.settings, ours.hardware, ours.case.tree.workdir))

    def _from_file(self, path: Path) -> Choice:
        """A slowdown that a file states is accepted by the change that brings the file, and by no later one."""
        baseline, other = baseline_files.read(path), self.runnable_other
        if other is None:
            return Choice(baseline)
        root, slowdown = Path(self.ours.case.tree.root), baseline.slowdown
        if path.is_relative_to(root) and self.ours.case.against:
            moved = _read_if_possible(other.case.tree.root / path.relative_to(root)) != baseline
        else:
            moved = bool(slowdown and slowdown.against == other.case.tree.commit)
        if not moved:
            return Choice(baseline)
        origin = replace(baseline.origin, note=MOVED)
        return Choice(replace(baseline, origin=origin), accepted=slowdown.ratio if slowdown else 1.0)


def _read_if_possible(path: Path) -> Baseline | None:
    with contextlib.suppress(UsageError):
        return baseline_files.read(path)
    return None
