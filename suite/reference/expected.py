"""What a step should give, and how the run's step measures against that."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from suite.reference import compare, hints
from suite.schema.record import Comparison, Note
from suite.trace import spill
from suite.trace.arrays import Named, is_finite, norm
from suite.trace.kinds import Key, Kind
from suite.trace.placements import part_of
from suite.trace.steps import Snapshot

MOST_SHARDS_KEPT = 8


@dataclass
class Expected:
    """What a step should give."""

    mean_loss: float = 0.0
    losses: list[float] = field(default_factory=list)
    """By shard; empty for a global batch."""
    gradients: Named = field(default_factory=dict)
    parts: dict[str, float] = field(default_factory=dict)
    own: list[Named] = field(default_factory=list)
    """Each shard's gradients before the exchange, where there are few enough to keep."""
    buffers: list[Named] = field(default_factory=list)
    unrepeatable: bool = False
    """The forward pass drew random numbers, in a case whose ranks may draw other ones."""
    notes: list[Note] = field(default_factory=list)
    """Of what was amiss with the ranks' draws."""
    unseen: dict[str, float] = field(default_factory=dict)
    """For gradients that are the run's own, since sketches showed no difference that matters: the distance shown."""
    terms: int = 0
    """How many the mean loss is of."""

    @property
    def overflowed(self) -> bool:
        return not all(map(is_finite, self.gradients.values()))

    def add(self, gradients: Named, shards: int) -> None:
        """Take one shard's gradients into the mean."""
        if 1 < shards <= MOST_SHARDS_KEPT:
            self.own.append(gradients)
        for name, gradient in gradients.items():
            share = gradient / shards
            self.parts[name] = self.parts.get(name, 0.0) + norm(share)
            if name in self.gradients:
                share += self.gradients[name]
            self.gradients[name] = spill.sealed(share)

    def extend(self, later: Expected) -> None:
        """Take in the shards that another process replayed, which follow those so far."""
        total, self.terms = self.mean_loss * self.terms + later.mean_loss * later.terms, self.terms + later.terms
        self.mean_loss = total / max(self.terms, 1)
        self.losses += later.losses
        self.buffers += later.buffers
        self.notes += later.notes
        self.unrepeatable |= later.unrepeatable
        for name, share in later.gradients.items():
            self.parts[name] = self.parts.get(name, 0.0) + later.parts[name]
            self.gradients[name] = spill.sealed(self.gradients[name] + share) if name in self.gradients else share


def measure(now: Snapshot, expected: Expected, noise: dict[str, float], last: Named) -> list[Comparison]:
    """Losses, gradients and buffers. `noise` bounds those that should be zero, and `last` is the step before's."""
    comparisons = [*_losses(now, expected)]
    if not any(rank.overflow for rank in now.ranks):
        comparisons += _gradients(now, expected, noise, last)
    for name in expected.buffers[0]:
        by_rank = [expected.buffers[rank.position.shard].get(name) for rank in now.ranks]
        comparisons.append(compare.tensor("buffers", now, Key(Kind.BUFFER, name), by_rank.__getitem__))
    return comparisons


def _losses(now: Snapshot, expected: Expected) -> Iterator[Comparison]:
    scored = [(number, rank, rank.loss) for number, rank in enumerate(now.ranks) if rank.loss is not None]
    if expected.losses:
        for number, rank, loss in scored:
            yield compare.loss(now.step, number, loss, expected.losses[rank.position.shard])
    elif scored:
        mean = sum(loss * rank.terms for _, rank, loss in scored) / sum(rank.terms for _, rank, _ in scored)
        yield compare.loss(now.step, None, mean, expected.mean_loss)


def _gradients(now: Snapshot, expected: Expected, noise: dict[str, float], last: Named) -> Iterator[Comparison]:
    first_ranks = {rank.position.shard: number for number, rank in reversed(list(enumerate(now.ranks)))}
    reported = {key.name for rank in now.ranks for key in rank.tensors if key.kind is Kind.GRADIENT}
    unexpected = reported - expected.gradients.keys()
    zeros = (
        {n: np.zeros_like(array) for n, array in now.named(Kind.GRADIENT).items() if n in unexpected}
        if unexpected
        else {}
    )
    for name, gradient in (expected.gradients | zeros).items():
        own = {first_ranks[shard]: alone[name] for shard, alone in enumerate(expected.own) if name in alone}
        hint = functools.partial(hints.gradient, groups=len(first_ranks), own=own, last=last.get(name))
        measured = compare.tensor("gradients", now, Key(Kind.GRADIENT, name), compare.constant(gradient), hint)
        floor = 0.0 if name in zeros else noise.get(name)
        apart = math.hypot(measured.distance, expected.unseen.get(name, 0.0))
        yield replace(measured, distance=apart, parts=_parts(now, measured, expected), noise=floor)


def _parts(now: Snapshot, measured: Comparison, expected: Expected) -> float:
    """Of the slice that was measured. Without the shards' own gradients, it is taken to cancel as the whole does."""
    name = measured.tensor or ""
    whole, held = expected.parts.get(name, 0.0), dict(now.holders(Key(Kind.GRADIENT, name))).get(measured.rank or 0)
    if not (whole and held and held.placements):
        return whole
    if expected.own:
        return sum(norm(part_of(own[name], held.placements)) for own in expected.own if name in own) / len(expected.own)
    return whole * measured.norm / (norm(expected.gradients[name]) or 1.0)
