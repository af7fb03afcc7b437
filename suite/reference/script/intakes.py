"""Which of the things that the ranks took in beside their loaders a copy is given. Data is, and a mistake must not be.

So nothing is given that all shards have alike, such as a constant or a gathered queue: the copy must arrive at that by
itself. Nor is a single number, or a multiple of what the copy has.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from suite.capture.script import generators
from suite.capture.script.sources import DataSources
from suite.reference.script.protocol import Feed
from suite.trace.arrays import Array
from suite.trace.steps import CallSite, Intake, RankStep, ScriptStep

Intakes = dict[CallSite, list[Intake]]
WORKED_OUT = (
    "at {}, the script uses a number that it works out on the host from its batch, and a copy is given only the "
    "batch's tensors. Work it out from those"
)


def for_copies(ranks: list[RankStep], readers: list[ScriptStep], whole_batch: bool) -> list[Intakes]:
    """For each shard's copy, or for the one that takes the global batch."""
    numbers = sorted({rank.position.shard for rank in ranks})
    shards = [_of_shard([rank.script.intakes for rank in ranks if rank.position.shard == each]) for each in numbers]
    found: list[Intakes] = [defaultdict(list) for _ in ([0] if whole_batch else shards)]
    for shard, (given, reader) in enumerate(zip(found, readers, strict=False)):
        for site, calls in shards[shard].items():
            for turn, intake in enumerate(calls):
                parts = [each[site][turn] for each in shards if turn < len(each.get(site, ()))]
                is_data = site.route in ("array", "rows") and _is_data(site, parts, reader, whole_batch)
                if whole_batch:
                    given[site].append(_joined(site, parts, is_data))
                else:
                    given[site].append(intake if is_data or site.route in ("seed", "labels") else _withheld(intake))
    return [dict(each) for each in found]


def _of_shard(ranks: list[Intakes]) -> Intakes:
    """What differs among a shard's ranks is each one's part of the model."""
    found = {site: [each[site] for each in ranks if site in each] for rank in ranks for site in rank}
    return {
        site: first
        for site, (first, *others) in found.items()
        if all(len(other) == len(first) and all(map(_same, other, first)) for other in others)
    }


def _same(one: Intake, other: Intake) -> bool:
    return one.values.shape == other.values.shape and one.values.tobytes() == other.values.tobytes()


def _is_whole(values: Array) -> bool:
    return values.dtype.kind in "biu" or (values.dtype.kind == "f" and bool((values == values.round()).all()))


def _is_data(site: CallSite, parts: list[Intake], reader: ScriptStep, whole_batch: bool) -> bool:
    first = parts[0].values
    if site.route == "array" and first.size == 1 and reader.samples != 1:
        return False
    if reader.collective and all(_counts_up(part.values) for part in parts):  # each sample's place among the gathered
        return False
    if not all(_same(part, parts[0]) for part in parts):
        return True
    return first.shape[:1] == (reader.samples,) and (_is_whole(first) or not whole_batch)  # labels may agree by chance


def _counts_up(values: Array) -> bool:
    return values.ndim == 1 and len(values) > 1 and values.dtype.kind in "iu" and bool((np.diff(values) == 1).all())


def _withheld(intake: Intake) -> Intake:
    return Intake(intake.values if intake.values.size == 1 else np.zeros(0), intake.generators, withheld=True)


def _joined(site: CallSite, parts: list[Intake], is_data: bool) -> Intake:
    first = replace(parts[0], generators=b"")
    if is_data and all(part.values.ndim and part.values.shape[1:] == first.values.shape[1:] for part in parts):
        rows = np.concatenate([part.rows for part in parts if part.rows is not None]) if site.route == "rows" else None
        return replace(first, values=np.concatenate([part.values for part in parts]), rows=rows)
    each_its_own = first.values.size == 1 and not all(_same(part, first) for part in parts)
    return _withheld(replace(first, values=np.array(np.nan)) if each_its_own else first)


class SourcePlayer(DataSources):
    def __init__(self, feed: Callable[[], Feed], altered: Callable[[], bool], at_batch: Callable[[], None]) -> None:
        self._feed, self._altered, self._at_batch, self._replaced = feed, altered, at_batch, False
        self.setting_up = True
        self.next_step()

    def next_step(self) -> None:
        self._turns, self._picked = Counter[CallSite](), dict[Any, Array]()
        self._number = ""

    @property
    def doubt(self) -> str:
        """What the script has on the host is still its own data, though its tensors are the run's."""
        return WORKED_OUT.format(self._number) if self._replaced and self._number else ""

    def passing(self, site: CallSite, own: Callable[[], Intake]) -> Any:
        feed, turn = self._feed(), self._turns[site]
        self._turns[site] += 1
        paired = site if site in feed.intakes or feed.in_stages else _nearest(site, feed.intakes)
        calls = () if paired in feed.evaluating else feed.intakes.get(paired)
        if not calls or (site.route in ("seed", "draw") and turn >= len(calls)):
            return None
        theirs = calls[turn % len(calls)]  # alone, it may accumulate more batches
        if site.route == "labels" and not self._altered():
            return None
        if site.route in ("array", "rows") and not (theirs.withheld or feed.batches):
            self._at_batch()
        given = self._given(site, own(), theirs) if site.route != "draw" else None
        if theirs.generators:
            generators.restore(theirs.generators)
        return given

    def _given(self, site: CallSite, own: Intake, theirs: Intake) -> Any:
        feed, mine, wanted = self._feed(), own.values, theirs.values
        if theirs.withheld:
            if site.route in ("array", "number") and mine.size == wanted.size == 1:
                explained = np.isclose(mine * [1, feed.world, 1 / feed.world], wanted.item()).any()
                self._number = self._number or ("" if explained else site.lines[0])
            return None
        if site.route == "seed":
            return wanted
        if (mine.dtype, mine.ndim) != (wanted.dtype, wanted.ndim):
            return None
        if feed.sizes and feed.batches and mine.shape != wanted.shape:  # it has a global batch, and goes through that
            return None
        if self.setting_up and feed.batches and mine.shape[1:] == wanted.shape[1:] and mine.size > wanted.size:
            return None  # the rank's share of a data set: a copy is given training batches, and evaluates all of it
        if own.rows is not None and theirs.rows is not None and min(len(own.rows), len(theirs.rows)) > 1:
            # What are the same rows alone, of inputs and of labels, must be the same rows on a rank.
            rows = self._picked.setdefault((own.length, theirs.length, own.rows.tobytes()), theirs.rows)
            if own.length == theirs.length and not np.array_equal(rows, theirs.rows):
                return rows.tolist()
        if _same(own, theirs) or _is_multiple(mine, wanted):
            return None
        self._replaced |= site.route == "array"
        return wanted


def _is_multiple(own: Array, theirs: Array) -> bool:
    if own.shape != theirs.shape or own.size < 2 or not own.any() or (_is_whole(own) and _is_whole(theirs)):
        return False
    factor = theirs.flat[largest := np.abs(own).argmax()] / own.flat[largest]
    return bool(factor and np.allclose(own * factor, theirs, rtol=1e-6, atol=0))


def _nearest(site: CallSite, intakes: Intakes) -> CallSite:
    """Alone, the script may reach the same line by another way, as when it does not call `spawn`."""

    def shared(other: CallSite) -> int:
        pairs = enumerate(zip(site.lines, other.lines, strict=False))
        return next((depth for depth, (mine, theirs) in pairs if mine != theirs), len(site.lines))

    best = max((each for each in intakes if each.route == site.route), key=shared, default=None)
    return best if best and shared(best) else site
