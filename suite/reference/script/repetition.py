"""One way of repeating a script's steps: shard by shard, or on the global batch."""

from __future__ import annotations

import contextlib
import functools
import math
from dataclasses import dataclass, replace

import numpy as np

from suite.devices import generator
from suite.reference import compare
from suite.reference.base import PASSES, Connections
from suite.reference.expected import Expected
from suite.reference.script import evaluations, intakes, static
from suite.reference.script.answers import RunAnswers
from suite.reference.script.matching import Layout, Matching
from suite.reference.script.protocol import CannotRepeatError, Feed, Repeated
from suite.reference.script.team import Team
from suite.schema.record import Effect, Note
from suite.trace.arrays import Named, equal, norm, nudged
from suite.trace.kinds import Key, Kind
from suite.trace.steps import ForwardPass, RankStep, Snapshot

MOST_PROBE_TEAMS = 3
OWN_STATISTICS = "each rank has its own {}, which a copy on the global batch cannot. Use SyncBatchNorm"
SAME_STEP = 1e-2
"""A probe whose loss is farther from the copy's is taking some other step, as when the loss has a schedule."""
ONLY_ROUNDING = 1e-5
"""One whose loss is farther than this must also show that it gives the copy's when nothing is nudged."""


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
        weights = self.now.only(lambda key: not key.is_moment)
        return compare.precise(weights.whole(Kind.WEIGHT, Kind.STATE, old=True))

    @functools.cached_property
    def gradients(self) -> Named:
        return self.now.named(Kind.GRADIENT)

    @functools.cached_property
    def trained(self) -> set[str]:
        if self.now.step is None:
            return {name for rank in self.now.ranks for name in rank.script.evaluated.trained}
        return {key.name for rank in self.now.ranks for key in rank.tensors if key.kind is Kind.WEIGHT}

    @functools.cached_property
    def rates(self) -> dict[str, float]:
        return {name: array.item() for name, array in self.now.named(Kind.LEARNING_RATE).items()}

    @functools.cached_property
    def buffers(self) -> set[str]:
        return {key.name for rank in self.now.ranks for key in rank.tensors if key.kind is Kind.BUFFER}

    @functools.cached_property
    def common_buffers(self) -> set[str]:
        holders = {name: self.now.holders(Key(Kind.BUFFER, name)) for name in self.buffers}
        return {name for name, each in holders.items() if len({held.digest for _, held in each}) == 1}

    @property
    def is_written_down(self) -> bool:
        """Whether its update can be repeated without the script."""
        return all(rank.script.all_written for rank in self.now.ranks)


@dataclass(frozen=True)
class Replayed:
    expected: Expected
    copies: list[Repeated]


class Repetition:
    def __init__(
        self,
        connections: Connections,
        whole_batch: bool,
        layout: Layout,
        summed: bool = False,
        guide: Repetition | None = None,
    ) -> None:
        """`summed` if the loss is a sum over samples: the ranks' mean of it is then a share of the whole batch's.

        A `guide` takes the global batch. The shards have from it what the script carries between steps, and it answers
        for the buffers that all ranks have alike.
        """
        self._summed, self._guide = summed, guide
        self._carried: list[Named] = []
        self._connections, self.whole_batch, self.matching = connections, whole_batch, Matching(layout)
        self._team: Team | None = None
        self._probes: Team | None = None
        self._repeats_at: int | None = None
        self._set_up: list[intakes.Intakes] = []
        """The first step's, for probes that start at a later one."""
        self._probe_teams = 0
        self.has_updated = False
        """A copy has repeated an update, for which it needed the run's gradients."""

    def close(self) -> None:
        for team in filter(None, [self._team, self._probes, self._guide]):
            team.close()

    def repeat(self, step: RankSteps) -> Replayed:
        feeds, guided = self._feeds(step), self._guide.repeat(step) if self._guide else None
        feeds = [replace(feed, carried=guided.copies[0].carried) for feed in feeds] if guided else feeds
        self._team = self._team or Team(self._connections, len(feeds))
        outcome = self._taken(self._team, step, feeds, step.starts, updates=True)
        self._carried = [feed.carried | copy.carried for feed, copy in zip(feeds, outcome.copies, strict=True)]
        if self.whole_batch and (name := self._each_shards_own(step, outcome.copies[0])):
            outcome.expected.notes.append(Note(Effect.UNVERIFIED, OWN_STATISTICS.format(name), PASSES))
        common = {n: a for n, a in guided.expected.buffers[0].items() if n in step.common_buffers} if guided else {}
        outcome.expected.buffers = [each | common for each in outcome.expected.buffers]
        if any(copy.rounds < 1 or copy.rounds % 1 for copy in outcome.copies):
            raise CannotRepeatError("alone, the script takes another number of batches for a step than its ranks do")
        return outcome

    def conclude(self, end: RankSteps) -> list[Repeated]:
        """What follows the last step."""
        return self._taken(self._team, end, self._feeds(end), end.starts).copies if self._team else []

    def _each_shards_own(self, step: RankSteps, copy: Repeated) -> str | None:
        """A norm that does not train, such as a teacher's, uses its statistics. A global batch has only one shard's."""
        moved = {self.matching.names.get(name) for name in copy.of_first_shard}
        first, *others = step.starts
        used = (name for name in first if name.endswith(("._mean", "._variance")) and name not in moved)
        return next((n for n in used for other in others if not equal(first[n], other.get(n, first[n]))), None)

    def nearby(self, step: RankSteps, plain: Expected, seed: int, size: float) -> Expected:
        """The step again from nudged weights, by copies of their own, since a script cannot take a step back."""
        if self._probes is None and self._probe_teams == MOST_PROBE_TEAMS:
            raise CannotRepeatError("the script ends too soon to take the step often enough. Have it train for longer")
        weights = nudged({name: step.starts[0][name] for name in sorted(step.trained)}, seed, size)
        feeds, starts = self._feeds(step, probing=True), [start | weights for start in step.starts]
        feeds = [replace(feed, carried=carried) for feed, carried in zip(feeds, self._carried, strict=True)]
        if self._probes is None:
            self._probes, self._probe_teams = Team(self._connections, len(feeds)), self._probe_teams + 1
        try:
            found = self._taken(self._probes, step, feeds, starts).expected
            while not _is_same_step(found, plain) and self._probes.steps <= (step.now.step or 0):
                found = self._taken(self._probes, step, feeds, starts).expected  # until its own count is the run's
            # What a script carries from step to step, such as a count of them, must not pass for rounding.
            if self._repeats_at != step.now.step and not _is_same_step(found, plain, ONLY_ROUNDING):
                again = self._taken(self._probes, step, feeds, step.starts).expected
                self._repeats_at = step.now.step if _is_same_step(again, plain, ONLY_ROUNDING / 10) else None
        except CannotRepeatError as error:  # it may have reached its last step
            self._probes.close()
            self._probes = None
            if error.by_machine:
                raise
            return self.nearby(step, plain, seed, size)
        if not _is_same_step(found, plain, SAME_STEP if self._repeats_at == step.now.step else ONLY_ROUNDING):
            raise CannotRepeatError("the script's loss is another when it takes the step again")
        return found

    def _feeds(self, step: RankSteps, probing: bool = False) -> list[Feed]:
        first, scripts = step.now.ranks[0], [reader.script for reader in step.readers]
        if obstacle := next((rank.script.obstacle for rank in step.now.ranks if rank.script.obstacle), ""):
            raise CannotRepeatError(obstacle)
        if first.script.runs:
            return static.feeds(step.now, self.whole_batch)
        if not step.starts[0].keys() >= step.trained:
            raise CannotRepeatError("the script's forward pass calls no paddle.nn.Layer after its optimizer is made")
        in_stages = any("pp" in rank.position.coordinates for rank in step.now.ranks)
        one_generator = generator.IS_SAVED_WHOLE and not self.whole_batch and len(scripts) == len(step.now.ranks)
        drawn = Snapshot([RankStep(rank.step, rank.position, {}, draws=rank.draws) for rank in step.now.ranks], {})
        feeds, taken_in = [], intakes.for_copies(step.now.ranks, scripts, self.whole_batch)
        self._set_up = self._set_up or taken_in
        swapped_in = evaluations.swapped_in(step.now, self.matching)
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
            feed = Feed(
                rank=next(number for number, rank in enumerate(step.now.ranks) if rank is step.readers[shard]),
                world=len(step.now.ranks),
                loaders=first.script.loaders,
                batches=batches,
                intakes=self._set_up[shard] | taken_in[shard] if probing else taken_in[shard],
                forwards=[] if in_stages else _joined([script.forwards for script in joined]),
                in_stages=in_stages,
                unexchanged=joined[0].unexchanged,
                loss_scale=first.loss_scale,
                overflow=first.overflow,
                draws=None if one_generator else (drawn, None if self.whole_batch else shard),
                evaluated=swapped_in,
                evaluating=frozenset(site for rank in step.now.ranks for site in rank.script.evaluated.sites),
                last=step.now.step is None,
            )
            if len(joined) > 1:
                firsts, sizes = [script.first_output for script in joined], [script.samples for script in joined]
                feed = replace(feed, first_outputs=firsts, sizes=sizes)
            feeds.append(feed)
        return feeds

    def _taken(
        self, team: Team, step: RankSteps, feeds: list[Feed], starts: list[Named], updates: bool = False
    ) -> Replayed:
        matching, divisor = self.matching, len(step.readers) if self._summed else team.size
        # A program may use its new weights within a run, so every static copy takes the update.
        updaters = range(team.size if feeds[0].runs else int(updates))
        answers = RunAnswers(step, matching, starts, updaters, alone=divisor == 1)
        copies, exchange, received = team.step(feeds, answers, divisor)
        if matching.unmatched:
            raise matching.unmatched
        self.has_updated |= answers.gave_gradients
        gradients, mean = matching.to_run(received.gradients), matching.to_run(exchange.gradients)
        losses = [copy.loss or 0.0 for copy in copies]
        expected = Expected(sum(losses) / divisor, [] if self.whole_batch else losses, gradients)
        expected.buffers = [matching.to_run(copy.buffers) for copy in copies] * (len(step.readers) // len(copies))
        expected.own = [matching.to_run(own) for own in exchange.own if not self.whole_batch]
        for own in received.unseen:
            expected.unseen[matching.names[own]] = math.hypot(received.unseen[own], exchange.unseen.get(own, 0.0))
        for own, parts in exchange.parts.items():
            with contextlib.suppress(KeyError, ZeroDivisionError):  # the script may have scaled the mean since
                name = matching.names[own]
                expected.parts[name] = parts * norm(gradients[name]) / norm(mean[name])
        return Replayed(expected, copies)


def _joined(shards: list[list[ForwardPass]]) -> list[ForwardPass]:
    """What the model must be given of a global batch, as far as that is the shards' inputs one after another."""
    if len(shards) == 1:
        return shards[0]
    found = []
    for passes in zip(*shards, strict=False):
        inputs = []
        with contextlib.suppress(ValueError):
            for parts in zip(*(each.inputs or () for each in passes), strict=True):
                if all(equal(part, parts[0]) for part in parts):
                    break
                inputs.append(np.concatenate(parts))
        found.append(ForwardPass(b"", inputs))
    return found


def _is_same_step(probe: Expected, plain: Expected, within: float = SAME_STEP) -> bool:
    return math.isclose(probe.mean_loss, plain.mean_loss, rel_tol=within, abs_tol=1e-6)
