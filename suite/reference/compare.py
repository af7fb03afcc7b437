"""Compare each rank's tensors with whole reference tensors, and keep the worst rank of each."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from suite.record import Comparison
from suite.reference import hints
from suite.trace.arrays import Array, Named, Tensors, distance, norm
from suite.trace.kinds import LEARNING_RATE, Key, Kind
from suite.trace.placements import part_of
from suite.trace.steps import Held, Snapshot

Hint = Callable[[Array, Array], str]
WORTH_A_HINT = 1e-6


def worst(comparisons: list[Comparison]) -> Comparison:
    return max(comparisons, key=lambda comparison: comparison.relative_to(comparison.norm))


def _measured(blank: Comparison, run: Array, expected: Array, hint: Hint) -> Comparison:
    measured = replace(blank, distance=distance(run, expected), norm=norm(expected), size=expected.size)
    return (
        replace(measured, hint=hint(run, expected)) if measured.relative_to(measured.norm) > WORTH_A_HINT else measured
    )


def tensor(
    check: str, now: Snapshot, key: Key, expected: Callable[[int], Array], hint: Hint = hints.general
) -> Comparison:
    """`expected` gives the whole tensor for a rank. A tensor that no rank reports counts as zero."""
    blank = Comparison(check, now.step, None, key.label, key.name or None, 0.0, 0.0)
    distinct: dict[tuple[Held, int], Comparison] = {}
    for rank, held in now.holders(key):
        whole = expected(rank)
        if (held, id(whole)) not in distinct:
            run = now.arrays[held.digest]
            distinct[held, id(whole)] = _measured(replace(blank, rank=rank), run, part_of(whole, held.placements), hint)
    if not distinct:
        return _measured(blank, np.zeros_like(expected(0)), expected(0), hint)
    return worst(list(distinct.values()))


def loss(step: int | None, rank: int | None, run: float, expected: float) -> Comparison:
    apart = abs(run - expected)
    hint = hints.values(run, expected) if apart else ""
    return Comparison("loss", step, rank, "loss", None, apart, abs(expected), hint=hint)


def update(
    now: Snapshot, before: Callable[[int, Key], Array], old: Named, new: Named, nearby: Named | None = None
) -> Iterator[Comparison]:
    """Each rank's move, new minus old weights, against the reference's. `nearby` is an equally right `new`."""
    for name, weight in new.items():
        key, move = Key(Kind.WEIGHT, name), weight - old[name]
        rounding = distance(_without_rounding_flips(nearby[name] - old[name], move, weight), move) if nearby else 0.0
        distinct: dict[tuple[Held, int], Comparison] = {}
        for rank, held in now.holders(key):
            start = before(rank, key)
            if (held, id(start)) not in distinct:
                expected, end = part_of(move, held.placements), now.arrays[held.digest]
                run = _without_rounding_flips(end - start, expected, end)
                blank = Comparison("update", now.step, rank, "update", name, 0.0, 0.0, rounding=rounding)
                distinct[held, id(start)] = _measured(blank, run, expected, hints.update)
        absent = Comparison("update", now.step, None, "update", name, math.inf, 1.0, hint="is reported by no rank")
        yield worst(list(distinct.values()) or [absent])


def _without_rounding_flips(run: Array, expected: Array, weight: Array) -> Array:
    """Forgive the few weights that a correct update rounds the other way.

    One unit in a weight's last place can be much of a small move. A wrong update changes far more of them.
    """
    if run.shape != expected.shape or np.array_equal(run, expected):
        return run
    flipped = (run != expected) & (np.abs(run - expected) <= np.spacing(np.abs(weight)))
    return np.where(flipped, expected, run) if np.count_nonzero(flipped) <= 4 + run.size // 100 else run


def state(now: Snapshot, expected: Tensors, rate: float | None) -> Iterator[Comparison]:
    """Optimizer state and the learning rate."""
    wanted = expected if rate is None else {LEARNING_RATE: np.array(rate)} | expected
    for key, array in wanted.items():
        yield tensor("update", now, key, constant(array))


def constant(array: Array) -> Callable[[int], Array]:
    return lambda rank: array
