"""In a copy, the loaders that fed the run's training give the run's batches."""

from __future__ import annotations

import pickle
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
import paddle

from suite.capture.script import generators
from suite.capture.script.loaders import Frozen, Names
from suite.capture.taps import Taps
from suite.reference.script.global_batch import GlobalBatch
from suite.reference.script.protocol import CannotRepeatError, Feed
from suite.trace import nests
from suite.trace.steps import LoadedBatch, LoaderId


class Feeding:
    def __init__(self, feed: Callable[[], Feed], give_up: Callable[[str], None]) -> None:
        self._feed, self._give_up, self._names = feed, give_up, Names()
        self._taken: Counter[LoaderId] = Counter()
        self.whole = GlobalBatch()

    def install(self, taps: Taps) -> None:
        self.whole.install(taps.patches)

        @taps.patches.around(paddle.io.DataLoader, "__iter__")
        def _(iterate: Any, loader: Any) -> Any:
            if not taps.listening:
                return iterate(loader)
            self._feed()
            return _Batches(self, loader, self._names.of(loader), iterate)

    def counterpart(self, name: LoaderId) -> LoaderId | None:
        """The run's loader that this one stands for: used from the same lines, or else first used in the same turn."""
        feed, turn = self._feed(), self._names.in_order.index(name)
        if name not in feed.loaders and turn < len(feed.loaders) and feed.loaders[turn] not in self._names.in_order:
            name = feed.loaders[turn]
        return name if name in feed.batches else None

    def next_batch(self, name: LoaderId, loader: Any) -> Any:
        given, number = self._feed().batches[name], self._taken[name]
        self._taken[name] += 1
        again = list(filter(None, given))
        try:
            if number >= len(given) and not again:
                raise CannotRepeatError("alone, the script takes its batches at other steps than its ranks do")
            parts = given[number] if number < len(given) else again[(number - len(given)) % len(again)]
            if parts is None:
                raise StopIteration
            batch = nests.mapped(Frozen.thawed, _joined(parts, loader, self.whole))
        except CannotRepeatError as error:
            self._give_up(str(error))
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


class _Batches:
    """Stands for a loader's iterator. One that fed no training, such as an evaluation's, reads its own data."""

    def __init__(self, feeding: Feeding, loader: Any, name: LoaderId, iterate: Any) -> None:
        self._feeding, self._loader, self._name, self._iterate = feeding, loader, name, iterate
        self._own: Any = None

    def __iter__(self) -> _Batches:
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        if name := self._feeding.counterpart(self._name):
            return self._feeding.next_batch(name, self._loader)
        if self._own is None:
            self._own = self._iterate(self._loader)
        return next(self._own)

    next = __next__


def _joined(parts: list[LoadedBatch], loader: Any, whole: GlobalBatch) -> Any:
    """The script's own collate function is given all samples, if it repeats itself. Else the batches are stacked."""
    batches = [pickle.loads(part.content) for part in parts]
    if len(parts) == 1:
        return batches[0]
    shapes = [[leaf.values.shape for leaf in nests.leaves(batch) if isinstance(leaf, Frozen)] for batch in batches]
    whole.sizes = [len(part.indices) if part.indices else own[0][0] for part, own in zip(parts, shapes, strict=True)]
    whole.repadded = any([shape[1:] for shape in own] != [shape[1:] for shape in shapes[0]] for own in shapes)
    samples = [pickle.loads(part.samples) if part.samples else None for part in parts]
    if all(samples) and all(_same(_collated(loader, own), batch) for own, batch in zip(samples, batches, strict=True)):
        return _collated(loader, [sample for part in parts for sample in pickle.loads(part.samples or b"")])
    try:
        return _stacked(batches)
    except (ValueError, KeyError, TypeError):
        raise CannotRepeatError("the ranks' batches cannot be joined into one global batch") from None


def _collated(loader: Any, samples: Any) -> Any:
    def frozen(leaf: Any) -> Any:
        return Frozen(leaf, leaf.dtype.name) if isinstance(leaf, np.ndarray) else Frozen.of(leaf)

    return nests.mapped(frozen, loader.collate_fn(samples))


def _same(one: Any, another: Any) -> bool:
    arrays = ([leaf.values for leaf in nests.leaves(nest) if isinstance(leaf, Frozen)] for nest in (one, another))
    return all(map(np.array_equal, *arrays))


def _stacked(parts: list[Any]) -> Any:
    first = parts[0]
    if isinstance(first, Frozen):
        return Frozen(np.concatenate([part.values for part in parts]), first.dtype)
    if isinstance(first, dict):
        return {key: _stacked([part[key] for part in parts]) for key in first}
    if isinstance(first, list) and any(isinstance(leaf, Frozen) for leaf in nests.leaves(first)):
        return [_stacked(list(column)) for column in zip(*parts, strict=True)]
    if isinstance(first, list):  # such as each sample's file name
        return [item for part in parts for item in part]
    if any(part != first for part in parts):
        raise ValueError
    return first
