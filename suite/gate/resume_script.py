"""A script resumed from its own checkpoint, and followed to its next one.

The ranks are launched unbroken, then killed after their first save, and then started with `model.resume_args` on what
that left. If they part from the unbroken launch, they are started once more, with its batches and random state.
"""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, replace

from suite.checks import resumption
from suite.checks.next_save import NextSave, Stretch, cues
from suite.checks.resumption import MarksByUpdate, Mismatch
from suite.config.resizing import resized
from suite.gate.version import Machine, Version
from suite.runtime.launch.recorder import Recorder
from suite.schema.case import words
from suite.schema.messages import Leg, Marked, Mode
from suite.schema.record import Effect, Failure, Note, Record, Resumed

SAVES_TRIED = 2
"""`model.resume_args` may name a later one. After these, the script is given all that a whole launch leaves."""
NO_SAVE = "the script saved no checkpoint. Raise steps, or have it save sooner with model.miniature_args"
SPARED = "The resumed script does not restore {}."
COUNTERS_ONLY = "Of the resumed script's next save only the counters were compared, since {}."


class NotResumableError(Exception):
    """Why resuming could not be tried."""


@dataclass(frozen=True)
class Ran:
    updates: MarksByUpdate
    tapes: dict[int, bytes]
    failure: Failure | None

    @property
    def stepped(self) -> bool:
        return bool(self.updates) and not self.updates[0][0].ended


def resumed(record: Record, whole: Version, small: Version | None, machine: Machine) -> Record:
    """`small`, the miniature, serves where the verified launch has no save, or no second one."""
    resumer, wrote = Resumer(whole, machine), machine.sandboxes and machine.sandboxes.writes.written
    if small and not resumer.saves:
        resumer, small = Resumer(small, machine), None
        if wrote and not resumer.saves:  # it may save in a way that is not seen
            resumer = Resumer(whole, machine)
    if not (resumer.saves or wrote):
        raise NotResumableError(NO_SAVE)
    found = resumer.resumed()
    if small and found.on_loading and not (found.differences or found.failure):
        with contextlib.suppress(NotResumableError):  # `model.resume_args` may name a save that it never makes
            if len((other := Resumer(small, machine)).saves) > 1 and (further := other.resumed()).until:
                resumer, found = other, further
    return replace(record.with_notes(*(Note(Effect.REMARK, each) for each in resumer.remarks)), resumed=found)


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
        """Before any other launch that saves, since the script may be given the files that the unbroken one left."""
        unbroken = self._unbroken.updates
        tried = [save for save in self.saves[:SAVES_TRIED] if save < len(unbroken) - 1]
        found = next(filter(None, map(self._from, tried)), None)
        found = found or self._from_the_end(self._stopped_after(len(unbroken) - 1) if tried else unbroken)
        return replace(found, in_miniature=self._version.inspected.setup.shortening is not None)

    def _stopped_after(self, update: int) -> MarksByUpdate:
        return self._launch("saving", Leg(update=update)).updates

    def _from(self, save: int) -> Resumed | None:
        """None if the script does not take up that save."""
        earlier, again = self._stopped_after(save), self._launch("resumed", Leg(update=self._length(save)))
        by_update = self._on_loading(earlier, again) if again.stepped else {}
        if (start := resumption.landing(by_update, self.saves)) is None:
            return None
        return self._onwards(start, earlier[start], by_update[start], again, far_enough=start == save)

    def _from_the_end(self, earlier: MarksByUpdate) -> Resumed:
        last, again = self.saves[-1] if self.saves else len(earlier) - 1, self._launch("resumed", Leg(update=0))
        if not again.stepped:
            if again.failure:
                return Resumed(self._unbroken.updates[last][0].step, failure=again.failure)
            raise NotResumableError("with model.resume_args the script took no step. Leave it some to take")
        by_update = self._on_loading(earlier, again)
        start = resumption.landing(by_update, self.saves) or min(last, len(earlier) - 1)
        return self._onwards(start, earlier[start], by_update[start], again, far_enough=False)

    def _on_loading(self, earlier: MarksByUpdate, again: Ran) -> dict[int, list[Mismatch]]:
        """How the resumed script's first update differs from each of the launch whose files it was given."""
        compare = resumption.on_other_ranks if self._other_size else resumption.differences
        return {update: compare(ranks, again.updates[0]) for update, ranks in enumerate(earlier) if update}

    def _onwards(
        self, start: int, earlier: list[Marked], on_loading: list[Mismatch], again: Ran, far_enough: bool
    ) -> Resumed:
        """The script has gone back to `start`. `far_enough` if `again` was let run until the save after that."""
        loaded = Resumed(earlier[0].step, resumption.lost(on_loading), on_loading=True)
        if loaded.differences:
            return loaded
        if spared := resumption.spared(on_loading):
            self.remarks.append(SPARED.format(", nor ".join(spared)))
        saves_again = start in self.saves[:-1]
        if saves_again and not far_enough:
            again = self._launch("resumed", Leg(update=self._length(start)))
        if again.failure or not saves_again:
            return replace(loaded, failure=again.failure)
        return self._to_next_save(start, earlier, again.updates, on_loading) or loaded

    def _length(self, start: int) -> int:
        """How many updates lie between a save and the next. Fewer ranks may need more for an epoch."""
        updates = next((each - start for each in self.saves if each > start), 0)
        return (updates + 1) * self._case.world_size if updates and self._other_size else updates

    def _to_next_save(
        self, start: int, earlier: list[Marked], own: MarksByUpdate, on_loading: list[Mismatch]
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
        leg = Leg(update=end - start, cues=cues(unbroken[start], own[0]))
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
        return set(words(given.get("args"))) <= set(words(given.get("resume_args")))
