"""Compare each rank's tensors with whole reference tensors, and keep the worst rank of each."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from suite.reference import hints
from suite.schema.record import Comparison
from suite.trace.arrays import Array, Named, Tensors, distance, norm
from suite.trace.formats import SMALLEST_FP16
from suite.trace.kinds import MASTER, Key, Kind
from suite.trace.placements import part_of
from suite.trace.steps import Held, Snapshot

Hint = Callable[[Array, Array], str]
WORTH_A_HINT = 1e-6


def worst(comparisons: list[Comparison]) -> Comparison:
    return max(comparisons, key=lambda comparison: comparison.relative_to(comparison.norm))


def _measured(blank: Comparison, run: Array, expected: Array, hint: Hint) -> Comparison:
    scale = norm(expected)
    apart = 0.0 if run is expected and math.isfinite(scale) else distance(run, expected)
    measured = replace(blank, distance=apart, norm=scale, size=expected.size)
    return (
        replace(measured, hint=hint(run, expected)) if measured.relative_to(measured.norm) > WORTH_A_HINT else measured
    )


def tensor(
    check: str, now: Snapshot, key: Key, expected: Callable[[int], Array | None], hint: Hint = hints.general
) -> Comparison:
    """`expected` gives the whole tensor for a rank, if it is known. One that no rank reports counts as zero."""
    blank = Comparison(check, now.step, None, key.label, key.name or None, 0.0, 0.0)
    distinct: dict[tuple[Held, int], Comparison] = {}
    for rank, held in now.holders(key):
        whole = expected(rank)
        if whole is not None and (held, id(whole)) not in distinct:
            run = now.arrays[held.digest]
            distinct[held, id(whole)] = _measured(replace(blank, rank=rank), run, part_of(whole, held.placements), hint)
    if not distinct and (whole := expected(0)) is not None:
        return _measured(blank, np.zeros_like(whole), whole, hint)
    return worst(list(distinct.values()))


def loss(step: int | None, rank: int | None, run: float, expected: float) -> Comparison:
    apart = abs(run - expected)
    hint = hints.values(run, expected) if apart else ""
    return Comparison("loss", step, rank, "loss", None, apart, abs(expected), hint=hint)


def update(
    now: Snapshot,
    before: Snapshot,
    old: Named,
    new: Named,
    state: Tensors,
    nearby: Named | None = None,
    foreign: bool = False,
) -> Iterator[Comparison]:
    """The run's update against one that was repeated from `old`, by whichever optimizer, and gave `new` and `state`.

    `before` is what the ranks held as theirs began, and `nearby` is an equally right `new`. Where the ranks keep a
    master weight, that is what is judged, so `old` and `new` must be `precise`. They are `foreign` if another kind
    of device computed them.
    """
    yield from _moves(now, before, old, new, nearby, foreign)
    for key, array in state.items():
        yield tensor("update", now, key, constant(array))
    yield from _rounded_masters(now)


def _moves(
    now: Snapshot, before: Snapshot, old: Named, new: Named, nearby: Named | None, foreign: bool
) -> Iterator[Comparison]:
    """Each rank's move, new minus old weights, against the reference's."""
    for name, weight in new.items():
        master, move = Key(Kind.STATE, name, MASTER), weight - old[name]
        key = master if any(now.holders(master)) else Key(Kind.WEIGHT, name)
        rounding = distance(_without_rounding_flips(nearby[name] - old[name], move, weight), move) if nearby else 0.0
        distinct: dict[tuple[Held, int], Comparison] = {}
        for rank, held in now.holders(key):
            start = part_of(old[name], held.placements) if key is master else before.of(rank, key)
            if (held, id(start)) not in distinct:
                expected, end = part_of(move, held.placements), now.arrays[held.digest]
                same = end is weight and start is old[name] and not held.placements
                run = expected if same else _without_rounding_flips(end - start, expected, end)
                run = _without_last_places(run, expected, start, end) if foreign else run
                blank = Comparison("update", now.step, rank, "update", name, 0.0, 0.0, rounding=rounding)
                distinct[held, id(start)] = _measured(blank, run, expected, hints.update)
        absent = Comparison("update", now.step, None, "update", name, math.inf, 1.0, hint="is reported by no rank")
        yield worst(list(distinct.values()) or [absent])


def precise(held: Tensors) -> Named:
    """The weights among `held`, each as its master weight if that is there too."""
    weights = {key.name: array for key, array in held.items() if key.kind is Kind.WEIGHT}
    return {name: held.get(Key(Kind.STATE, name, MASTER), array) for name, array in weights.items()}


def _rounded_masters(now: Snapshot) -> Iterator[Comparison]:
    """Each rank's half-precision weight, against its master weight rounded to nearest."""
    for key, master in now.only(lambda key: key.slot == MASTER).whole(Kind.STATE).items():
        bits = np.ascontiguousarray(master, np.float32).view(np.uint32)
        bfloat16 = ((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).view(np.float32)
        either = (
            tensor("update", now, Key(Kind.WEIGHT, key.name), constant(rounded), _not_its_master)
            for rounded in (master.astype(np.float16).astype(np.float32), bfloat16)
        )
        yield min(either, key=lambda comparison: comparison.relative_to(comparison.norm))


def _not_its_master(run: Array, rounded: Array) -> str:
    return "is not its master weight, rounded: not copied back after the update?"


def clipping(now: Snapshot, factor: float) -> Iterator[Comparison]:
    """Gradients that were clipped in half precision, against the same ones multiplied exactly by this factor."""
    for name, gradient in now.named(Kind.GRADIENT).items():
        measured = tensor("update", now, Key(Kind.CLIPPED_GRADIENT, name), constant(gradient * factor), hints.update)
        underflow = SMALLEST_FP16 * math.sqrt(measured.size)  # what float16 may lose of elements near zero
        yield replace(measured, distance=max(measured.distance - underflow, 0.0))


def _without_rounding_flips(run: Array, expected: Array, weight: Array) -> Array:
    """Forgive the few weights that a correct update rounds the other way.

    One unit in a weight's last place can be much of a small move. A wrong update changes far more of them.
    """
    if run.shape != expected.shape or np.array_equal(run, expected):
        return run
    flipped = (run != expected) & (np.abs(run - expected) <= np.spacing(np.abs(weight)))
    return np.where(flipped, expected, run) if np.count_nonzero(flipped) <= 4 + run.size // 100 else run


def _without_last_places(run: Array, expected: Array, start: Array, end: Array) -> Array:
    """Another device's formula may round every weight otherwise.

    For AdamW's decay a GPU rounds a factor, a product and a sum, and the CPU two sums: half a unit each, at most.
    """
    if run.shape != expected.shape:
        return run
    return np.where(np.abs(run - expected) <= 2 * np.spacing(np.maximum(np.abs(start), np.abs(end))), expected, run)


def constant(array: Array) -> Callable[[int], Array]:
    return lambda rank: array
