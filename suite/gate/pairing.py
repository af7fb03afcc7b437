"""Which of the other version's cases is each of ours compared with?"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass


@dataclass(frozen=True)
class Traits:
    """A case of either version, under today's names for its files."""

    identity: tuple[str, str, str]
    """The model or a script's path, the strategy, and the world size."""
    settings: str | None
    """A fingerprint, or None if the case could not be composed."""
    overrides: frozenset[str]


LIKENESS: list[Callable[[Traits], Hashable]] = [
    lambda row: row,
    lambda row: (row.identity, row.settings),
    lambda row: row.overrides,  # the same row, whose meaning a config file changed
    lambda row: row.identity,
]


def pair(ours: dict[int, Traits], theirs: list[Traits]) -> dict[int, int]:
    """Our positions to theirs: the most alike first, and then in order."""
    pairs: dict[int, int] = {}
    for likeness in LIKENESS:
        free: dict[Hashable, list[int]] = {}
        for number in sorted(set(range(len(theirs))) - set(pairs.values())):
            free.setdefault(likeness(theirs[number]), []).append(number)
        for number, row in ours.items():
            if number not in pairs and (alike := free.get(likeness(row))):
                pairs[number] = alike.pop(0)
    return pairs
