"""The reference for a script. It cannot repeat the forward pass, but it can repeat the exchange and the update."""

from __future__ import annotations

import functools
import pickle
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from suite import limits
from suite.case import Case
from suite.messages import Compared
from suite.record import Comparison
from suite.reference import compare, hints
from suite.reference.anchored import NOISE_ULPS
from suite.training import recipes
from suite.training.recipes import OLD
from suite.training.stream import Snapshot
from suite.training.tensors import Key, norm, sketches, summarised

EPSILON = limits.EPSILON["fp32"]


class Observed:
    def __init__(self, case: Case) -> None:
        self._case = case

    def step(self, before: Snapshot, now: Snapshot) -> Compared:
        """A script may change weights between its updates, so each frame brings its own starting point."""
        assert now.step is not None
        gradients, old = now.named("gradient"), now.named("old weight")
        norms = {name: norm(gradient) for name, gradient in gradients.items()}
        bound = NOISE_ULPS * EPSILON * max(norms.values(), default=0.0)
        quiet = {name for name, size in norms.items() if size <= bound}
        comparisons = [*_reduction(now, quiet), *_worst_ranks(_updates(now))]
        summaries = {}
        if summarised(now.step, self._case.verified_steps - 1):
            # What may be only rounding, as for a bias before a norm, would make any change look large.
            telling = gradients.keys() - quiet
            moves = {name: array - old[name] for name, array in now.named("weight").items() if name in telling}
            state = now.whole(lambda kind: compare.is_state(kind) and not kind.startswith(OLD))
            state = {key: array for key, array in state.items() if key.name in telling}
            state |= now.whole("buffer".__eq__)
            summaries = sketches({name: gradients[name] for name in moves}, moves, state)
        return Compared(now.step, comparisons, summaries, now.received)


def _reduction(now: Snapshot, quiet: set[str]) -> Iterator[Comparison]:
    size = len(now.frames)
    held = [now.held(rank, "own gradient") for rank in range(size)]
    for name in now.named("own gradient") if size > 1 else ():
        own = {rank: gradients[name] for rank, gradients in enumerate(held) if name in gradients}
        mean = functools.reduce(np.add, (gradient / size for gradient in own.values()))
        hint = functools.partial(hints.gradient, groups=size, own=own)
        measured = compare.tensor("reduction", now, Key("reduced gradient", name), compare.constant(mean), hint)
        parts = sum(map(norm, own.values())) / size
        yield replace(measured, kind="gradient", parts=parts, noise=4 * EPSILON * parts if name in quiet else None)


def _updates(now: Snapshot) -> Iterator[Comparison]:
    """Each rank's, from its own gradients, so that a wrong exchange is not blamed on the optimizer."""
    seen = set()
    for rank, frame in enumerate(now.frames):
        pieces = {key: piece for key, piece in frame.pieces.items() if key.kind not in ("own gradient", "buffer")}
        if (account := (frozenset(pieces.items()), pickle.dumps(frame.description))) not in seen:
            seen.add(account)
            yield from (replace(each, rank=rank) for each in _update(Snapshot([frame], now.arrays)))


def _update(alone: Snapshot) -> Iterator[Comparison]:
    earlier = alone.whole(lambda kind: kind.startswith(OLD))
    old = {Key(key.kind.removeprefix(OLD), key.name): array for key, array in earlier.items()}
    for recipe in alone.frames[0].description:
        weights, state = recipes.follow(recipe, old, alone.named("gradient"))
        yield from compare.update(alone, lambda rank, key: old[key], alone.named("old weight"), weights)
        yield from compare.state(alone, state, None)


def _worst_ranks(comparisons: Iterator[Comparison]) -> list[Comparison]:
    worst: dict[tuple[str, str | None], Comparison] = {}
    for each in comparisons:
        key = each.kind, each.tensor
        worst[key] = max(worst.get(key, each), each, key=limits.error)
    return list(worst.values())
