"""What can be repeated of a script without running it: the exchange of gradients, and the optimizer's step."""

from __future__ import annotations

import functools
import pickle
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from suite.reference import compare, hints
from suite.reference.script import following
from suite.schema.record import Comparison
from suite.trace.arrays import Named, differences, norm, sketches
from suite.trace.kinds import Key, Kind
from suite.trace.steps import Held, Snapshot

if TYPE_CHECKING:
    from suite.checks.limits import Tolerance


def quiet(gradients: Named, tolerance: Tolerance) -> set[str]:
    """Those that may be only rounding, as for a bias before a norm."""
    norms = {name: norm(gradient) for name, gradient in gradients.items()}
    bound = tolerance.noise_beside(max(norms.values(), default=0.0))
    return {name for name, size in norms.items() if size <= bound}


def summaries(now: Snapshot, gradients: Named, left_out: set[str]) -> dict[str, tuple[float, ...]]:
    """A script may change weights between its updates, so each step brings its own starting point."""
    old, telling = now.named(Kind.WEIGHT, old=True), gradients.keys() - left_out
    moves = differences({name: array for name, array in now.named(Kind.WEIGHT).items() if name in telling}, old)
    state = {key: array for key, array in now.whole(Kind.STATE).items() if key.name in telling}
    others = state | now.whole(Kind.BUFFER, Kind.LEARNING_RATE)
    return sketches({name: gradients[name] for name in moves}, moves, others)


def reduction(now: Snapshot, small: set[str], tolerance: Tolerance, summed: bool = False) -> Iterator[Comparison]:
    """Each gradient after the exchange, against the mean of the ranks' own or, if `summed`, their sum."""
    size = len(now.ranks)
    held, divisor = [now.of_rank(rank).named(Kind.OWN_GRADIENT) for rank in range(size)], 1 if summed else size
    for name in now.named(Kind.OWN_GRADIENT) if size > 1 else ():
        own = {rank: gradients[name] for rank, gradients in enumerate(held) if name in gradients}
        mean = functools.reduce(np.add, (gradient / divisor for gradient in own.values()))
        hint = functools.partial(hints.gradient, groups=size, own=own)
        measured = compare.tensor("reduction", now, Key(Kind.REDUCED_GRADIENT, name), compare.constant(mean), hint)
        parts = sum(map(norm, own.values())) / divisor
        noise = tolerance.noise_of_sum(parts) if name in small else None
        yield replace(measured, kind="gradient", parts=parts, noise=noise)


def updates(now: Snapshot) -> list[Comparison]:
    """Each rank's, from its own gradients, so that a wrong exchange is not blamed on the optimizer."""
    seen, found = set(), dict[tuple[str, str | None], list[Comparison]]()
    for number, rank in enumerate(now.ranks):
        telling = {key: held for key, held in rank.tensors.items() if key.kind not in (Kind.OWN_GRADIENT, Kind.BUFFER)}
        if (step_inputs := (frozenset(telling.items()), pickle.dumps(rank.script.recipes))) not in seen:
            seen.add(step_inputs)
            own = replace(
                rank, tensors={key: Held(held.digest) for key, held in telling.items()}
            )  # its parts as wholes
            for each in _update(Snapshot([own], now.arrays)):
                found.setdefault((each.kind, each.tensor), []).append(replace(each, rank=number))
    return list(map(compare.worst, found.values()))


def _update(alone: Snapshot) -> Iterator[Comparison]:
    old = alone.whole(Kind.WEIGHT, Kind.STATE, old=True)
    for recipe in alone.ranks[0].script.recipes:
        weights, state = following.follow(recipe, old, alone.named(Kind.GRADIENT))
        yield from compare.update(alone, lambda rank, key: old[key], alone.named(Kind.WEIGHT, old=True), weights)
        yield from compare.state(alone, state, None)
