"""One way of repeating a script's steps: shard by shard, or on the global batch."""

from __future__ import annotations

import contextlib
import functools
import math
import threading
from dataclasses import dataclass, replace

from suite.reference import compare
from suite.reference.base import Connections
from suite.reference.expected import Expected
from suite.reference.script import static
from suite.reference.script.matching import Layout, Matching
from suite.reference.script.protocol import Anchor, CannotRepeatError, Feed, Repeated, Shapes
from suite.reference.script.team import CopyLostError, Team
from suite.trace.arrays import Named, equal, norm, nudged
from suite.trace.kinds import Kind
from suite.trace.steps import RankStep, Snapshot

NO_LOADER = "the script takes no batch from a paddle.io.DataLoader, through which a copy of it is given the run's data"
MOST_PROBE_TEAMS = 3
SAME_STEP = 1e-2
"""A probe whose loss is farther from the copy's is taking some other step, as when the loss has a schedule."""


@dataclass(frozen=True)
class RankSteps:
    """The run's step, with the whole tensors that several repetitions of it need."""

    now: Snapshot

    @functools.cached_property
    def readers(self) -> list[RankStep]:
        """For each shard, the first of its ranks that has read batches."""
        shards = sorted({rank.position.shard for rank in self.now.ranks})
        ranks = sorted(self.now.ranks, key=lambda rank: not rank.script.batches)
        return [next(rank for rank in ranks if rank.position.shard == shard) for shard in shards]

    @functools.cached_property
    def starts(self) -> list[Named]:
        return [self.now.named(Kind.START, shard=reader.position.shard) for reader in self.readers]

    @functools.cached_property
    def old(self) -> Named:
        """The weights as the update found them; under mixed precision, the master weights."""
        return compare.precise(self.now.whole(Kind.WEIGHT, Kind.STATE, old=True))

    @functools.cached_property
    def gradients(self) -> Named:
        return self.now.named(Kind.GRADIENT)

    @functools.cached_property
    def trained(self) -> set[str]:
        return {key.name for rank in self.now.ranks for key in rank.tensors if key.kind is Kind.WEIGHT}

    @functools.cached_property
    def rates(self) -> dict[str, float]:
        return {name: array.item() for name, array in self.now.named(Kind.LEARNING_RATE).items()}

    @property
    def is_written_down(self) -> bool:
        """Whether its update can be repeated without the script."""
        return all(rank.script.all_written for rank in self.now.ranks)


@dataclass(frozen=True)
class Outcome:
    expected: Expected
    copies: list[Repeated]


class Repetition:
    def __init__(self, connections: Connections, whole_batch: bool, layout: Layout, summed: bool = False) -> None:
        """`summed` if the loss is a sum over samples: the ranks' mean of it is then a share of the whole batch's."""
        self._summed = summed
        self._connections, self.whole_batch, self.matching = connections, whole_batch, Matching(layout)
        self._team: Team | None = None
        self._probes: Team | None = None
        self._probe_teams, self._settling = 0, threading.Lock()

    def close(self) -> None:
        for team in filter(None, [self._team, self._probes]):
            team.close()

    def repeat(self, step: RankSteps) -> Outcome:
        feeds = self._feeds(step)
        self._team = self._team or Team(self._connections, len(feeds))
        outcome = self._taken(self._team, step, feeds, step.starts, updates=True)
        if any(copy.rounds < 1 or copy.rounds % 1 for copy in outcome.copies):
            raise CannotRepeatError("alone, the script takes another number of batches for a step than its ranks do")
        return outcome

    def nearby(self, step: RankSteps, plain: Expected, seed: int, size: float) -> Expected:
        """The step again from nudged weights, by copies of their own, since a script cannot take a step back."""
        if self._probes is None and self._probe_teams == MOST_PROBE_TEAMS:
            raise CannotRepeatError("the script ends too soon to take the step often enough. Have it train for longer")
        weights = nudged({name: step.starts[0][name] for name in sorted(step.trained)}, seed, size)
        feeds, starts = self._feeds(step), [start | weights for start in step.starts]
        if self._probes is None:
            self._probes, self._probe_teams = Team(self._connections, len(feeds)), self._probe_teams + 1
        try:
            found = self._taken(self._probes, step, feeds, starts).expected
            while not _is_same_step(found, plain) and self._probes.steps <= (step.now.step or 0):
                found = self._taken(self._probes, step, feeds, starts).expected  # until its own count is the run's
        except CannotRepeatError as error:  # it may have reached its last step
            self._probes.close()
            self._probes = None
            if isinstance(error, CopyLostError) and error.by_machine:
                raise
            return self.nearby(step, plain, seed, size)
        if not _is_same_step(found, plain):
            raise CannotRepeatError("the script's loss is another when it takes the step again")
        return found

    def _feeds(self, step: RankSteps) -> list[Feed]:
        first, scripts = step.now.ranks[0], [reader.script for reader in step.readers]
        if obstacle := next((rank.script.obstacle for rank in step.now.ranks if rank.script.obstacle), ""):
            raise CannotRepeatError(obstacle)
        if first.script.runs:
            return static.feeds(step.now, self.whole_batch)
        if not all(script.batches for script in scripts):
            raise CannotRepeatError(NO_LOADER)
        if not step.starts[0].keys() >= step.trained:
            raise CannotRepeatError("the script's forward pass calls no paddle.nn.Layer after its optimizer is made")
        in_stages = any("pp" in rank.position.coordinates for rank in step.now.ranks)
        one_generator = not self.whole_batch and len(scripts) == len(step.now.ranks)
        drawn = Snapshot([RankStep(rank.step, rank.position, {}, draws=rank.draws) for rank in step.now.ranks], {})
        feeds = []
        for shard, joined in enumerate([scripts] if self.whole_batch else [[script] for script in scripts]):
            try:
                batches = {
                    name: [
                        list(parts) if all(parts) else None
                        for parts in zip(*(s.batches[name] for s in joined), strict=True)
                    ]
                    for name in joined[0].batches
                    if all(name in script.batches for script in joined)
                }
            except ValueError:
                raise CannotRepeatError("the ranks take different numbers of batches, which cannot be joined") from None
            forwards = [] if in_stages or len(joined) > 1 else joined[0].forwards
            draws = None if one_generator else (drawn, None if self.whole_batch else shard)
            firsts = [script.first_output for script in joined] if len(joined) > 1 else []
            scaling = first.loss_scale, first.overflow
            feeds.append(Feed(first.script.loaders, batches, forwards, joined[0].unexchanged, *scaling, draws, firsts))
        return feeds

    def _taken(
        self, team: Team, step: RankSteps, feeds: list[Feed], starts: list[Named], updates: bool = False
    ) -> Outcome:
        matching, divisor = self.matching, len(step.readers) if self._summed else team.size

        def answer(number: int, shapes: Shapes) -> Anchor:
            with self._settling:
                matching.settle(shapes, starts[number], step.trained)
                anchor = Anchor(matching.to_copy(starts[number]), alone=divisor == 1, reports=number == 0)
                shared = {name for rank in step.now.ranks for name in rank.script.synchronised}
                synchronised = frozenset(own for own, name in matching.names.items() if name in shared)
                anchor = replace(anchor, synchronised=synchronised)
                if (number or not updates) and not feeds[0].runs:  # a program may use its new weights within a run
                    return anchor
                moved = {n: old for n, old in step.old.items() if not equal(old, starts[0][n])}
                gradients, clipped = map(matching.to_copy, [step.gradients, step.now.named(Kind.CLIPPED_GRADIENT)])
                anchor = replace(anchor, written_down=step.is_written_down)
                return replace(
                    anchor, old=matching.to_copy(moved), gradients=gradients, clipped=clipped, rates=step.rates
                )

        copies, exchange = team.step(feeds, answer, divisor)
        gradients, mean = matching.to_run(copies[0].gradients), matching.to_run(exchange.gradients)
        losses = [copy.loss or 0.0 for copy in copies]
        expected = Expected(sum(losses) / divisor, [] if self.whole_batch else losses, gradients)
        expected.buffers = [matching.to_run(copy.buffers) for copy in copies] * (len(step.readers) // len(copies))
        expected.own = [matching.to_run(own) for own in exchange.own if not self.whole_batch]
        for own, parts in exchange.parts.items():
            with contextlib.suppress(KeyError, ZeroDivisionError):  # the script may have scaled the mean since
                name = matching.names[own]
                expected.parts[name] = parts * norm(gradients[name]) / norm(mean[name])
        return Outcome(expected, copies)


def _is_same_step(probe: Expected, plain: Expected) -> bool:
    return math.isclose(probe.mean_loss, plain.mean_loss, rel_tol=SAME_STEP, abs_tol=1e-6)
