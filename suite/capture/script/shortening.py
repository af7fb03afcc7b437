"""A script's loaders and data sets. In the miniature, this makes them short, on ranks and in copies alike.

A data set shows a shorter length, and so the script, its samplers and its schedule all agree on a short epoch.
"""

from __future__ import annotations

import contextlib
import inspect
import itertools
import sys
import traceback
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from paddle import io

from suite.patches import Function, Patches
from suite.schema.course import Feeder, Shortening, evaluated

SAMPLERS = io.BatchSampler, io.DistributedBatchSampler, io.RandomSampler, io.SequenceSampler


class Shortener:
    def __init__(self, plan: Shortening | None, rank: int, made: Callable[[Any, Feeder], None] | None = None) -> None:
        """With no plan, it only tells `made` of each loader."""
        self._plan, self._made = plan, made
        self._training = {each.turn: each for each in plan.of_rank(rank)} if plan else {}
        self._sites: dict[tuple[object, ...], Feeder] = {}
        self._turns, self._patched = itertools.count(), set[tuple[type, str]]()
        self._shown: dict[int, tuple[Any, int, int]] = {}
        """By id: a data set or a sampler, its real length, and the one to show."""
        self._read: dict[int, Any] = {}
        """Those whose real length the script has been shown."""
        self._measuring: set[int] = set()
        self.indexed: Any = None
        """The data set from which a sample was last read."""

    def install(self, patches: Patches | None = None) -> None:
        self._patches = patches or Patches("miniature")

        @self._patches.around(io.DataLoader, "__init__")
        def _(construct: Function, /, loader: Any, dataset: Any, *rest: Any, **options: Any) -> None:
            self._meet(dataset)
            construct(loader, dataset, *rest, **options)
            self._loader(loader)

        for kind in SAMPLERS if self._plan else ():
            self._patches.around(kind, "__init__")(self._sampler)
        for kind in _descendants(io.Dataset):
            self._watch(kind)

        def derived(kind: type, /, **options: Any) -> None:
            super(io.Dataset, kind).__init_subclass__(**options)  # type: ignore[misc]
            self._watch(kind)

        self._patches.set(io.Dataset, "__init_subclass__", classmethod(derived))

    def _watch(self, kind: type) -> None:
        if self._plan:
            self._show_length(kind)
        else:
            self._replace(kind, "__getitem__", self._item)

    def _item(self, read: Function, /, data: Any, *arguments: Any, **options: Any) -> Any:
        sample, self.indexed = read(data, *arguments, **options), data
        return sample

    def _sampler(self, construct: Function, /, sampler: Any, *arguments: Any, **options: Any) -> None:
        self._meet(arguments[0] if arguments else options.get("dataset", options.get("data_source")))
        construct(sampler, *arguments, **options)

    def _meet(self, data: Any) -> None:
        """A set that the plan does not know is shortened only now, when it is clear that it is no part of another."""
        if not self._plan or id(data) in self._shown or not (real := self._real(data)):
            return
        short = self._planned(data, real) or evaluated(real, self._plan.unit)
        self._shorten(data, real, short)

    def _planned(self, data: Any, real: int) -> int | None:
        return self._plan.lengths.get(f"{type(data).__name__} {real}") if self._plan else None

    def _shorten(self, sized: Any, real: int, short: int) -> None:
        if type(sized) is list:
            del sized[short:]
        elif not self._show_length(type(sized)):
            short = real
        self._shown[id(sized)] = sized, real, short

    def _real(self, sized: Any) -> int:
        if id(sized) in self._shown:
            return self._shown[id(sized)][1]
        with contextlib.suppress(Exception), self._measured(sized):
            return len(sized)
        return 0

    @contextlib.contextmanager
    def _measured(self, sized: Any) -> Iterator[None]:
        self._measuring.add(id(sized))
        try:
            yield
        finally:
            self._measuring.discard(id(sized))

    def _replace(self, kind: type, name: str, wrapper: Function) -> bool:
        """Whether it could be done: not to an array, say."""
        if (kind, name) not in self._patched and inspect.isfunction(getattr(kind, name, None)):
            self._patches.around(kind, name)(wrapper)
            self._patched.add((kind, name))
        return (kind, name) in self._patched

    def _show_length(self, kind: type) -> bool:
        return self._replace(kind, "__len__", self._length)

    def _length(self, whole: Function, sized: Any) -> int:
        if id(sized) in self._measuring:  # by us, or by its subclass
            return whole(sized)
        with self._measured(sized):
            real = whole(sized)
        if (shown := self._shown.get(id(sized))) and real == shown[1]:
            return shown[2]
        short = self._planned(sized, real)
        if short is None:
            self._read[id(sized)] = sized
        return short or real

    def _loader(self, loader: Any) -> None:
        data, sampler, turn = loader.dataset, loader.batch_sampler, next(self._turns)
        stream = isinstance(data, io.IterableDataset)
        real = 0 if stream else self._real(data)
        lines = tuple((frame.f_code, line) for frame, line in traceback.walk_stack(sys._getframe()))
        site = type(data), real, lines  # the loader that trains may be made anew for each epoch
        planned = self._training.get(turn) or self._sites.get(site)
        if planned and planned.kind == type(data).__name__:
            self._sites[site] = planned
            self._cut(data, planned.shown) if stream else self._cut(sampler, planned.batches)
        shown = self._shown.get(id(data), (data, real, real))[2]
        batches = 0 if stream else shown if sampler is None else _length_of(sampler)
        # A sampler of the script's own need not say either.
        batch = _count(sampler, "batch_size", 1 if sampler is None else -(-shown // max(batches, 1)))
        readers = _count(sampler, "nranks", round(shown / (max(batches, 1) * batch)))
        found = Feeder(type(data).__name__, real, shown, batch, batches, readers, turn, stream, loader.num_workers)
        if self._made:
            self._made(loader, replace(found, shown=-shown) if shown < real and id(data) in self._read else found)

    def _cut(self, source: Any, count: int) -> None:
        """A stream, or a sampler that goes by no length. A copy's has too many batches, as it takes all shards'."""
        stream = isinstance(source, io.IterableDataset)
        real = self._real(source)
        differs = stream or count < real or (self._plan and self._plan.alone)
        if not (count and differs) or id(source) in self._shown:
            return
        if type(source) is list or self._replace(type(source), "__iter__", self._first_of):
            self._shorten(source, real, count)

    def _first_of(self, iterate: Function, source: Any) -> Iterator[Any]:
        if id(source) not in self._shown:
            return iterate(source)
        return itertools.islice(iterate(source), self._shown[id(source)][2])


def _count(sampler: Any, name: str, guess: int) -> int:
    return max(1, said if isinstance(said := getattr(sampler, name, None), int) else guess)


def _length_of(sampler: Any) -> int:
    with contextlib.suppress(Exception):
        return len(sampler)
    return 0


def _descendants(kind: Any) -> Iterator[type]:
    for each in kind.__subclasses__():
        yield each
        yield from _descendants(each)
