"""What several checks share."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

from suite.schema.record import Record
from suite.schema.verdict import Finding
from suite.trace.mesh import DATA_AXES

K = TypeVar("K", bound=Hashable)
T = TypeVar("T")


def grouped(items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    groups: dict[K, list[T]] = {}
    for each in items:
        groups.setdefault(key(each), []).append(each)
    return groups


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def numbered(ranks: Sequence[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks[:8]))}{' and more' if len(ranks) > 8 else ''}"


def ranks(record: Record, numbers: Sequence[int]) -> str:
    """`rank 1`, with its place in the mesh where the mesh has more than a data-parallel axis."""
    if len(numbers) > 1:
        return numbered(numbers)
    along = record.ranks[numbers[0]].position.coordinates
    where = (
        f" ({', '.join(f'{axis} {index}' for axis, index in along.items())})" if along.keys() - set(DATA_AXES) else ""
    )
    return f"rank {numbers[0]}{where}"


def thinned(failures: list[Finding]) -> list[Finding]:
    """All of the first failing step, then the first finding of the next few: they are mostly its effects."""
    ordered = sorted(failures, key=lambda finding: finding.step or 0)
    steps = [list(group) for _, group in itertools.groupby(ordered, lambda finding: finding.step)]
    return [*steps[0], *(later[0] for later in steps[1:10])] if steps else []


def complete(record: Record) -> bool:
    expected = list(range(len(record.ranks[0].steps) if record.ranks else 0))
    listed = all([step.step for step in rank.steps] == expected for rank in record.ranks)
    whole = listed and all(rank.finished and rank.taken == record.case.steps for rank in record.ranks)
    return whole and record.failure is None and len(record.ranks) == record.case.world_size
