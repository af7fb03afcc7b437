"""In a copy, the loaders and queues that fed the run's training give the run's batches."""

from __future__ import annotations

import concurrent.futures
import contextlib
import functools
import pickle
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
import paddle

from suite.capture.script import generators
from suite.capture.script.loaders import Batches, Frozen, Names, is_batch, tap_queues
from suite.capture.taps import Taps
from suite.reference.script.global_batch import GlobalBatch
from suite.reference.script.protocol import CannotRepeatError, Feed, UnjoinedError
from suite.trace import nests
from suite.trace.arrays import Array
from suite.trace.steps import LoadedBatch, LoaderId


class Feeding:
    def __init__(
        self, feed: Callable[[], Feed], give_up: Callable[[CannotRepeatError], None], at_batch: Callable[[], None]
    ) -> None:
        self._feed, self._give_up, self._at_batch, self._names = feed, give_up, at_batch, Names()
        self._taken: Counter[LoaderId] = Counter()
        self._ends: dict[LoaderId, Any] = {}
        self.whole = GlobalBatch()

    def install(self, taps: Taps, at_first_batch: Callable[[], object]) -> None:
        self._taps = taps
        if self._feed().sizes:
            self.whole.install(taps.patches)
        tap_queues(taps, self._from_queue)

        @taps.patches.around(paddle.io.DataLoader, "__iter__")
        def _(iterate: Any, loader: Any) -> Any:
            if not taps.listening:
                return iterate(loader)
            if not self._names.in_order:
                at_first_batch()
            name, own = self._names.of(loader), functools.cache(lambda: iterate(loader))

            def take() -> Any:
                """A loader that fed no training, such as an evaluation's, reads its own data."""
                return self.next_batch(theirs, loader) if (theirs := self.counterpart(name)) else next(own())

            return Batches(loader, take)

    def _from_queue(self, name: LoaderId, get: functools.partial[Any]) -> Any:
        """Its own thread goes on, since only that knows how the script marks the end of an epoch."""
        if name not in self._feed().batches:
            return get()
        own = self._ends.pop(name) if name in self._ends else get()
        with contextlib.suppress(StopIteration):
            batch = self.next_batch(name, None)
            self._ends |= {} if is_batch(own) else {name: own}
            return batch
        while is_batch(own):
            own = None if isinstance(get.args[0], concurrent.futures.Future) else get()
        return own

    def counterpart(self, name: LoaderId) -> LoaderId | None:
        """The run's loader that this one stands for: used from the same lines, or else first used in the same turn."""
        if not self._taps.listening:
            return None
        feed, turn = self._feed(), self._names.in_order.index(name)
        if name not in feed.loaders and turn < len(feed.loaders) and feed.loaders[turn] not in self._names.in_order:
            name = feed.loaders[turn]
        return name if name in feed.batches else None

    def next_batch(self, name: LoaderId, loader: Any) -> Any:
        given, number = self._feed().batches[name], self._taken[name]
        self._taken[name] += 1
        self._at_batch()
        again = list(filter(None, given))
        try:
            if number >= len(given) and not again:
                raise CannotRepeatError("alone, the script takes its batches at other steps than its ranks do")
            parts = given[number] if number < len(given) else again[(number - len(given)) % len(again)]
            if parts is None:
                raise StopIteration
            batch = nests.mapped(Frozen.thawed, _joined(parts, loader, self.whole))
        except CannotRepeatError as error:
            self._give_up(error)
            raise
        generators.restore(parts[0].generators)
        return batch

    def take_rounds(self) -> float:
        """How often the step's batches were gone through. Going round again gives the same mean."""
        taken, self._taken, rounds = self._taken, Counter(), [1.0]
        for name, given in self._feed().batches.items():
            if count := len(list(filter(None, given))):
                rounds.append(1 + (taken[name] - len(given)) / count)
        return min(rounds) if min(rounds) < 1 else max(rounds)


def _joined(parts: list[LoadedBatch], loader: Any, whole: GlobalBatch) -> Any:
    """The script's own collate function is given all samples, if it repeats itself. Else the batches are stacked."""
    batches = [pickle.loads(part.content) for part in parts]
    if all(part.content == parts[0].content for part in parts):  # each rank may take its share by hand
        return batches[0]
    shapes = [[values.shape for values in _arrays(batch)] for batch in batches]
    counts = (len(part.indices) if part.indices else own[0][0] for part, own in zip(parts, shapes, strict=True))
    whole.sizes = list(counts)
    whole.repadded = any([shape[1:] for shape in own] != [shape[1:] for shape in shapes[0]] for own in shapes)
    samples = [part.samples for part in parts if part.samples]
    collate, state = functools.partial(_collated, loader, parts[0].seed), generators.save()
    repeats = len(samples) == len(parts) and all(map(_same, (collate([own]) for own in samples), batches))
    if repeats and generators.save() == state:
        joined = collate(samples)
        if parts[0].seed is None or _holds(joined, batches, whole.sizes):  # it may draw for each sample
            return joined
    try:
        return _stacked(batches)
    except (ValueError, KeyError, TypeError):
        raise UnjoinedError("the ranks' batches cannot be joined into one global batch") from None


def _collated(loader: Any, seed: int | None, samples: list[bytes]) -> Any:
    def frozen(leaf: Any) -> Any:
        return Frozen(leaf, leaf.dtype.name) if isinstance(leaf, np.ndarray) else Frozen.of(leaf)

    with generators.seeded(seed):
        return nests.mapped(frozen, loader.collate_fn([sample for each in samples for sample in pickle.loads(each)]))


def _arrays(nest: Any) -> list[Array]:
    leaves = (leaf.values if isinstance(leaf, Frozen) else leaf for leaf in nests.leaves(nest))
    return [leaf for leaf in leaves if isinstance(leaf, np.ndarray) and leaf.ndim]


def _same(one: Any, another: Any) -> bool:
    return all(map(np.array_equal, _arrays(one), _arrays(another)))


def _holds(joined: Any, batches: list[Any], sizes: list[int]) -> bool:
    """Whether each shard's batch lies in the joined one, padding aside."""
    for batch, start, size in zip(batches, np.cumsum([0, *sizes]), sizes, strict=False):
        for whole, part in zip(_arrays(joined), _arrays(batch), strict=False):
            by_sample = (len(whole), len(part), whole.ndim) == (sum(sizes), size, part.ndim)
            if by_sample and not np.array_equal(whole[start:][tuple(map(slice, part.shape))], part):
                return False
    return True


def _stacked(parts: list[Any]) -> Any:
    first = parts[0]
    if isinstance(first, Frozen):
        return Frozen(np.concatenate([part.values for part in parts]), first.dtype)
    if isinstance(first, np.ndarray):
        return np.concatenate(parts)
    if isinstance(first, dict):
        return {key: _stacked([part[key] for part in parts]) for key in first}
    if isinstance(first, list | tuple) and _arrays(first):
        return getattr(first, "_make", type(first))(_stacked(list(column)) for column in zip(*parts, strict=True))
    if isinstance(first, list):  # such as each sample's file name
        return [item for part in parts for item in part]
    if any(part != first for part in parts):
        raise ValueError
    return first
