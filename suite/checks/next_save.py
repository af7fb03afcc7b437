"""Whether a resumed script goes on to the same next checkpoint as the unbroken one."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from suite.checks.resumption import MarksByUpdate, Mismatch, differences, lost
from suite.schema.messages import Marked, Save
from suite.schema.record import Resumed


def cues(then: list[Marked], now: list[Marked]) -> tuple[dict[str, int], ...]:
    """By rank and track, how many batches the unbroken script had taken before those that the resumed one needs."""
    return tuple(
        {track: count - new.taken.get(track, 0) for track, count in old.taken.items()}
        for old, new in zip(then, now, strict=True)
    )


@dataclass(frozen=True)
class NextSave:
    """What one rank's next checkpoint must be."""

    first: Save
    again: Save
    """The first, in another unbroken launch. What differs between the two, such as a date, says nothing."""
    wanted: Save

    def numbers(self, found: Save, counters_only: bool) -> Iterator[tuple[str, str]]:
        """Each that is wrong, with both values. One that never moves is a setting, which resuming may change."""
        for key, wanted in self.wanted.numbers.items():
            before = self.first.numbers.get(key)
            moves = (before != wanted or "best" in key[1].lower()) and self.again.numbers.get(key) == before
            wrong = repr(got := found.numbers.get(key, wanted)) != repr(wanted) and got != wanted
            if moves and wrong and (isinstance(wanted, int) or not counters_only):
                yield _name(key), f"{got:.9g}, where the unbroken run saved {wanted:.9g}"
        for file, counts in self.wanted.names.items():
            columns = zip(self.first.names.get(file, ()), counts, found.names.get(file, ()), strict=False)
            for before, wanted, got in columns if self.again.names.get(file) == self.first.names.get(file) else ():
                if before < wanted and got < wanted:  # a time in the name only grows
                    yield f"number in the name {file}", f"{got}, where the unbroken run's has {wanted}"

    def tensors(self, found: Save) -> Iterator[str]:
        """By their bits alone, since Paddle's names for an optimizer's state depend on the order of construction."""
        held, files = set(found.tensors.values()), {file for file, _ in found.tensors}
        for key, wanted in self.wanted.tensors.items():
            if wanted not in held and key[0] in files and self.again.tensors.get(key) == self.first.tensors.get(key):
                yield _name(key)

    def epochs_repeated(self, found: Save) -> Iterator[tuple[str, str]]:
        """On another number of ranks, epochs are the only count that must agree, and only in that they go on."""
        for key, wanted in self.wanted.numbers.items():
            before, got = self.first.numbers.get(key, wanted), found.numbers.get(key, wanted)
            if "epoch" in key[1].lower() and isinstance(wanted, int) and got <= before < wanted:
                yield _name(key), f"{got:g}, where it had loaded {before:g}"


@dataclass(frozen=True)
class Stretch:
    """The unbroken launch from one save to the next."""

    unbroken: MarksByUpdate
    wanted: list[NextSave]
    same: Resumed
    on_loading: list[Mismatch]

    def was_fed(self, resumed: MarksByUpdate) -> bool:
        """Up to the first update that differs: a model's inputs may depend on its weights."""
        for then, now in zip(self.unbroken[:-1], resumed, strict=False):
            found = differences(then, now)
            if lost(found):
                break
            if any(kind in ("place in the data", "random state") for _, _, kind, _ in found):
                return False
        return True

    def judged(
        self, resumed: MarksByUpdate, counters_only: bool = False, also_wrong_in: Resumed | None = None
    ) -> Resumed | None:
        """None if it made no save there. A number that was right without the tape is right."""
        last, step = len(self.unbroken) - 1, self.unbroken[-1][0].step
        if len(resumed) <= last or not any(each.saved.tensors for each in resumed[last]):
            return None
        # A rank that has taken up the first one's batch norm statistics evaluates, and saves, with those.
        borrowed = {rank for _, rank, kind, _ in self.on_loading if kind == "buffer" and rank}
        found: list[Mismatch] = []
        values: dict[str, str] = {}
        for rank, (wanted, got) in enumerate(zip(self.wanted, resumed[last], strict=True)):
            for name, said in wanted.numbers(got.saved, counters_only or bool(borrowed)):
                if also_wrong_in is None or name in also_wrong_in.values:
                    found.append((step, rank, "saved number", name))
                    values.setdefault(name, said)
            if not counters_only and rank not in borrowed:
                found += [(step, rank, "saved tensor", name) for name in wanted.tensors(got.saved)]
        parted = (lost(differences(*pair)) for pair in zip(self.unbroken, resumed, strict=False))
        found += [] if counters_only else next(filter(None, parted), [])
        return replace(self.same, differences=lost(found), values=values)


def _name(key: tuple[str, str]) -> str:
    return " in ".join(filter(None, reversed(key))) or "value"
