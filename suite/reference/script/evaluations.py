"""An evaluation on the ranks beside the same in the copies. Samples are known by what the model gave for them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from suite.reference.script.matching import Matching
from suite.schema.evaluation import Evaluation
from suite.trace.arrays import Array, Named
from suite.trace.kinds import Key, Kind
from suite.trace.steps import Evaluated, RankStep, Snapshot

SAME_OUTPUT = 2e-5
"""Of the largest. A batch of another size, or a model in slices, rounds differently."""


def swapped_in(now: Snapshot, matching: Matching) -> list[Named]:
    """For each set of weights with which the ranks evaluated, what a copy needs beyond the step's own."""
    reporter = next((rank for rank in now.ranks if rank.script.evaluated.numbers), None)
    found = []
    for slot in map(str, range(reporter.script.evaluated.weights if reporter else 0)):
        names = {
            key.name
            for rank in now.ranks
            for key, held in rank.tensors.items()
            if (key.kind, key.slot) == (Kind.EVALUATED, slot) and held != rank.tensors.get(Key(Kind.START, key.name))
        }
        weights = now.only(lambda key, slot=slot, names=names: key.slot == slot and key.name in names)  # type: ignore[misc]
        swapped = any(names & rank.script.evaluated.trained for rank in now.ranks)  # buffers move by themselves
        found.append(matching.to_copy(weights.named(Kind.EVALUATED)) if swapped else {})
    return found


def measured(now: Snapshot, copies: list[Evaluated], after: int, precision: str, gathers: bool) -> Evaluation | None:
    """`gathers` if the script's loss compares the samples of all ranks' batches."""
    ranks: list[Evaluated] = [rank.script.evaluated for rank in now.ranks]
    numbers, aside = [each.numbers for each in ranks], next((each.aside for each in ranks if each.aside), [])
    if not (any(numbers) and copies and copies[0].rows):
        return Evaluation(after, numbers, aside=aside) if any(numbers) or aside else None
    alone, readers = copies[0].rows, dict[int, list[Array]]()
    for rank in now.ranks:
        readers[rank.position.shard] = readers.get(rank.position.shard) or rank.script.evaluated.rows
    known, expected = np.unique(alone[0], return_counts=True)
    taken = np.concatenate([np.zeros(0), *(rows[0] for rows in readers.values() if rows)])
    excess = np.bincount(_nearest(known, taken), minlength=len(known)) - expected
    telling = len(known) > len(alone[0]) / 8  # or other samples would give the same
    unlike = {shard for shard, rows in readers.items() if not (telling and _are_among(rows, alone))}
    regrouped = any(_is_regrouped(each, copies[0]) for each in ranks if each.rows)
    weights, buffers = _differing(rank for rank in now.ranks if rank.script.evaluated.rows)
    return Evaluation(
        after,
        numbers,
        [each.numbers for each in copies if each.rows and _are_among(each.rows, alone)] or [copies[0].numbers],
        samples=len(alone[0]),
        shares=[len(rows[0]) if rows else 0 for rows in readers.values()],
        twice=int(excess.clip(min=0).sum()),
        left_out=int(-excess.clip(max=0).sum()),
        unlike=[number for number, rank in enumerate(now.ranks) if rank.position.shard in unlike],
        regrouped=regrouped or gathers,
        collectives=sorted({name for each in ranks for name in each.collectives}),
        weight=next(iter(weights), ""),
        buffer=next(iter(buffers), ""),
        precision=precision,
        aside=aside,
    )


def _is_regrouped(rank: Evaluated, alone: Evaluated) -> bool:
    """Whether it took the whole set too, and in other batches."""
    own, theirs = rank.rows[0], alone.rows[0]
    return len(own) == len(theirs) and (rank.batches != alone.batches or not _are_close(own, theirs))


def _are_close(rows: Array, known: Array) -> bool:
    return bool((abs(known - rows) <= SAME_OUTPUT * abs(known).max()).all())


def _nearest(ordered: Array, values: Array) -> Array:
    return np.searchsorted((ordered[1:] + ordered[:-1]) / 2, values)


def _are_among(layers: list[Array], alone: list[Array]) -> bool:
    pairs = zip(layers, map(np.sort, alone), strict=False)
    return all(_are_close(rows, known[_nearest(known, rows)]) for rows, known in pairs)


def _differing(ranks: Iterable[RankStep]) -> tuple[list[str], list[str]]:
    """The weights, and the other tensors, that some of these ranks evaluated with other values than others."""
    digests, trained = defaultdict(set), set[str]()
    for rank in ranks:
        trained |= rank.script.evaluated.trained
        for key, held in rank.tensors.items():
            if key.kind is Kind.EVALUATED:
                digests[key.name, key.slot, held.placements].add(held.digest)
    names = [name for (name, *_), each in digests.items() if len(each) > 1]
    return [name for name in names if name in trained], [name for name in names if name not in trained]
