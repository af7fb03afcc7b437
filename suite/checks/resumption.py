"""Which update a resumed script has gone back to, and what it has lost on loading."""

from __future__ import annotations

import math

from suite.schema.messages import Marked, Marks

MarksByUpdate = list[list[Marked]]
"""Of one launch, by update and rank. If the script ended by itself, that is the last."""
Mismatch = tuple[int, int, str, str]
"""Step, rank, kind and name."""
RARELY_RESTORED = {
    "buffer": "its buffers",
    "random state": "its random state",
    "place in the data": "its place in the data",
    "loss scale": "its loss scale",
}
ORDER = {"saved number": -1, "weight": 0, "learning rate": 2, "saved tensor": 3}
MOST_LISTED = 20


def saves(launch: MarksByUpdate) -> list[int]:
    """The updates that follow a checkpoint. One from before training restores nothing."""
    return [update for update, ranks in enumerate(launch) if update and any(each.saved.tensors for each in ranks)]


def differences(then: list[Marked], now: list[Marked]) -> list[Mismatch]:
    """At its very end, a script may have had no rate, and no batch, left to show."""
    found = []
    for rank, (old, new) in enumerate(zip(then, now, strict=True)):
        keys = (key for key in old.marks | new.marks if key[0] == "weight" or (key in old.marks and key in new.marks))
        found += [(old.step, rank, *key) for key in keys if old.marks.get(key) != new.marks.get(key)]
    return [each for each in found if each[2] != "schedule"]


def lost(found: list[Mismatch]) -> list[Mismatch]:
    kept = (each for each in found if each[2] not in RARELY_RESTORED)
    return sorted(kept, key=lambda each: ORDER.get(each[2], 1))[:MOST_LISTED]


def spared(found: list[Mismatch]) -> list[str]:
    """Other ranks are expected to take up the first one's buffers."""
    kinds = {kind for _, rank, kind, _ in found if rank == 0 or kind != "buffer"}
    return [words for kind, words in RARELY_RESTORED.items() if kind in kinds]


def landing(by_update: dict[int, list[Mismatch]], saved: list[int]) -> int | None:
    """The update whose weights the resumed script holds."""
    matching = [update for update, found in by_update.items() if all(each[2] != "weight" for each in found)]
    return min(matching, key=lambda each: (each not in saved, len(lost(by_update[each]))), default=None)


def on_other_ranks(then: list[Marked], now: list[Marked]) -> list[Mismatch]:
    """Whole tensors must be the same. A rate may follow from the number of ranks, and a schedule need only go on."""
    ratio, old, found = len(now) / len(then), _whole(then, 0), dict[tuple[str, str], int]()
    for rank in range(len(now)):
        new = _whole(now, rank)
        for key in (key for key in old if key in new or key[0] == "weight"):
            if key[0] == "learning rate":
                rates = (float(old[key]) * ratio**power for power in (0, 0.5, 1, -1))
                same = ("schedule", key[1]) in old or any(math.isclose(r, float(new[key]), rel_tol=1e-5) for r in rates)
            else:
                same = key[0] in RARELY_RESTORED or old[key] == new.get(key)
            if not same:
                found.setdefault(key, rank)
    return [(then[0].step, rank, *key) for key, rank in found.items()]


def _whole(ranks: list[Marked], own: int) -> Marks:
    """As one rank sees each tensor: its own part, and the rest from those that hold it."""
    parts: dict[tuple[str, str], dict[str, str]] = {}
    for rank in ranks[own], *ranks:
        for key, mark in rank.marks.items():
            part, _, value = mark.rpartition(" ") if mark.startswith("(") else ("", "", mark)
            parts.setdefault(key, {}).setdefault(part, value)
    return {
        key: each.get("") or each.get("()") or str(sum(map(int, each.values())) % 2**64) for key, each in parts.items()
    }
