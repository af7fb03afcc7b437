"""A script resumed from its own checkpoint, and followed to its next one.

The ranks are launched unbroken, then killed after their first save, and then started with `model.resume_args` on what
that left. If they part from the unbroken launch, they are started once more, with its batches and random state.
"""

from __future__ import annotations

import shlex
from dataclasses import dataclass, replace

from suite.checks import resumption
from suite.checks.resumption import Difference, NextSave, Stretch, Updates
from suite.config.resizing import resized
from suite.gate.version import Machine, Version
from suite.runtime.launch.recorder import Recorder
from suite.schema.messages import Leg, Marked, Mode
from suite.schema.record import Failure, Resumed

SAVES_TRIED = 2
"""`model.resume_args` may name a later one. After these, the script is given all that a whole launch leaves."""
SPARED = "The resumed script does not restore {}."
COUNTERS_ONLY = "Of the resumed script's next save only the counters were compared, since {}."


class NotResumableError(Exception):
    """Why the script could not be tried."""


@dataclass(frozen=True)
class Ran:
    updates: Updates
    tapes: dict[int, bytes]
    failure: Failure | None


class Resumer:
    def __init__(self, version: Version, machine: Machine) -> None:
        self._version, self._machine, self._case = version, machine, version.case
        self._other_size = resized(self._case) if self._case.verify.resume_world_size else None
        self.remarks: list[str] = []
        steps = self._case.verified_steps if self._case.to_end else self._case.steps
        self._unbroken = self._launch("saving", Leg(step=steps, records=True))
        self.saves = resumption.saves(self._unbroken.updates)

    def _launch(self, mode: Mode, leg: Leg, tapes: dict[int, bytes] | None = None) -> Ran:
        case = self._other_size if self._other_size and mode == "resumed" else self._case
        task = replace(self._version.task(mode), case=case, leg=leg)
        machine = replace(self._machine, prefix=self._machine.prefix if mode == "resumed" else "unbroken-")
        launch, heard = machine.run(
            task, ["rank"], lambda: Recorder(task), lambda heard: len(heard.checkpoints) == case.world_size, tapes
        )
        if launch.failure and mode == "saving":
            raise NotResumableError(f"in a further launch, {launch.failure.message}")
        return Ran([list(ranks) for ranks in zip(*heard.marks, strict=False)], heard.checkpoints, launch.failure)

    def resumed(self) -> Resumed:
        tried = (save for save in self.saves[:SAVES_TRIED] if save < len(self._unbroken.updates) - 1)
        found = next(filter(None, map(self._from, [*tried, None])))
        return replace(found, in_miniature=self._version.inspected.setup.shortening is not None)

    def _from(self, save: int | None) -> Resumed | None:
        """None if the script does not take up that save."""
        unbroken = self._unbroken.updates
        earlier = self._launch("saving", Leg(update=save or len(unbroken) - 1)).updates
        start = save or (self.saves[-1] if self.saves else len(earlier) - 1)
        again = self._launch("resumed", Leg(update=self._length(start) if save else 0))
        if not again.updates or again.updates[0][0].ended:
            if save or again.failure:
                return None if save else Resumed(unbroken[start][0].step, failure=again.failure)
            raise NotResumableError("with model.resume_args the script took no step. Leave it some to take")
        compare = resumption.on_other_ranks if self._other_size else resumption.differences
        by_update = {update: compare(ranks, again.updates[0]) for update, ranks in enumerate(earlier) if update}
        if (landed := resumption.landing(by_update, self.saves)) is None and save:
            return None
        start = landed or min(start, len(earlier) - 1)
        loaded = Resumed(earlier[start][0].step, resumption.lost(by_update[start]), on_loading=True)
        if loaded.differences:
            return loaded
        if spared := resumption.spared(by_update[start]):
            self.remarks.append(SPARED.format(", nor ".join(spared)))
        if start not in self.saves[:-1]:
            return replace(loaded, failure=again.failure)
        if start != save:
            again = self._launch("resumed", Leg(update=self._length(start)))
        if again.failure:
            return replace(loaded, failure=again.failure)
        return self._to_next_save(start, earlier[start], again.updates, by_update[start]) or loaded

    def _length(self, start: int) -> int:
        """How many updates lie between a save and the next. Fewer ranks may need more for an epoch."""
        updates = next((each - start for each in self.saves if each > start), 0)
        return (updates + 1) * self._case.world_size if updates and self._other_size else updates

    def _to_next_save(
        self, start: int, earlier: list[Marked], own: Updates, on_loading: list[Difference]
    ) -> Resumed | None:
        """None if it is not meant to save again."""
        unbroken, end = self._unbroken.updates, self.saves[self.saves.index(start) + 1]
        wanted = [
            NextSave(*(e.saved for e in ranks)) for ranks in zip(unbroken[start], earlier, unbroken[end], strict=True)
        ]
        until = unbroken[end][0].step
        whole = Resumed(unbroken[start][0].step, until=until)
        if self._other_size:
            theirs = own[saved[0]][0].saved if (saved := resumption.saves(own)) else None
            wrong = dict(wanted[0].epochs_repeated(theirs)) if theirs else {}
            repeated = [(until, 0, "saved number", name) for name in wrong]
            return replace(whole, differences=repeated, values=wrong) if wrong else None
        stretch = Stretch(unbroken[start : end + 1], wanted, whole, on_loading)
        if (unfed := stretch.judged(own)) and not unfed.differences:
            return unfed
        leg = Leg(update=end - start, cues=resumption.cues(unbroken[start], own[0]))
        fed = self._launch("resumed", leg, self._unbroken.tapes)
        if why := self._no_proof(stretch, earlier, fed, leg):
            self.remarks.append(COUNTERS_ONLY.format(why))
        found = stretch.judged(own if fed.failure else fed.updates, counters_only=bool(why), also_wrong_in=unfed)
        if found or why or not self._trains_alike():
            return found
        return replace(whole, differences=[(until, 0, "save", "")])

    def _no_proof(self, stretch: Stretch, earlier: list[Marked], fed: Ran, leg: Leg) -> str:
        """Why a tensor that differs would not show that something was lost."""
        if fed.failure or not stretch.was_fed(fed.updates):
            return "it could not be given the unbroken run's batches and random state"
        if any(kind == "loss scale" for _, _, kind, _ in stretch.on_loading):
            return "it goes on from another loss scale"
        if (found := stretch.judged(fed.updates)) is None or not found.differences:
            return ""
        again = self._launch("resumed", leg, self._unbroken.tapes).updates
        pairs = [(stretch.unbroken[0], earlier), *zip(fed.updates, again, strict=False)]
        repeats = not any(resumption.lost(resumption.differences(*pair)) for pair in pairs)
        return "" if repeats else "two launches of it never give the same bits"

    def _trains_alike(self) -> bool:
        """Whether `model.resume_args` leaves out nothing, such as how often to save."""
        given = self._case.model.options
        first, then = (
            set(map(str, each) if isinstance(each, list) else shlex.split(str(each or "")))
            for each in (given.get("args"), given.get("resume_args"))
        )
        return first <= then
