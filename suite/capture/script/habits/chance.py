"""The random numbers in a script's data: its shuffles, its noise, and what its samples draw as they are loaded."""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import pickle
import random
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sized
from dataclasses import replace
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import paddle
from paddle.io.dataloader import dataloader_iter, fetcher

from suite import callers
from suite.capture.inventory import Inventory
from suite.capture.script.habits.journal import MOST_FACTS, Journal, short
from suite.capture.script.loaders import contents
from suite.capture.script.observations import arrays
from suite.devices.generator import position
from suite.patches import Function, Patches, look_alike
from suite.schema.habits import Fetch, Noise, Shuffle
from suite.trace.digests import digest

SHUFFLING = "shuffle", "permutation", "choice", "sample"
GAUSSIAN, UNIFORM = ("normal", "standard_normal", "randn"), ("uniform", "random", "rand")
FETCHES = 8
"""As many of a worker's batches are looked at, each time that it goes through its data."""
MOST_GENERATORS = MOST_SHUFFLES = 64
"""The second in one step."""


class NotedGenerator(np.random.Generator):
    """NumPy's own class cannot be patched."""


def _state(generator: Any) -> str:
    if generator is paddle:
        return short(position())
    if isinstance(generator, np.random.Generator):
        return short(pickle.dumps(generator.bit_generator.state))
    return short(pickle.dumps(generator.getstate() if hasattr(generator, "getstate") else generator.get_state()))


def _size(items: Any) -> int:
    is_listed = isinstance(items, list | range) or (isinstance(items, np.ndarray) and items.ndim > 0)
    return len(items) if is_listed else int(items) if isinstance(items, int | np.integer) else 0


def _sampling() -> int:
    frames = (each for each in callers.outwards() if callers.module_of(each) == dataloader_iter.__name__)
    data_set = next((getattr(each.f_locals.get("self"), "_dataset", None) for each in frames), None)
    return len(data_set) if isinstance(data_set, Sized) and not isinstance(data_set, paddle.io.IterableDataset) else 0


class Loading(threading.local):
    """What the samples of the batch that this thread is reading have done."""

    seeded: set[int] | None = None
    shuffles: list[Shuffle] | None = None

    @contextlib.contextmanager
    def noting(self, seeded: set[int], shuffles: list[Shuffle] | None) -> Iterator[None]:
        self.seeded, self.shuffles = seeded, shuffles
        try:
            yield
        finally:
            self.seeded = None


class Chance:
    def __init__(self, journal: Journal, inventory: Inventory) -> None:
        self._journal, self._inventory, self._loading = journal, inventory, Loading()
        self._generators: WeakValueDictionary[int, Any] = WeakValueDictionary()
        self._drawn: list[tuple[Noise, int]] = []
        """Since the last batch or backward pass, each with its length."""
        self._used: list[tuple[Noise, int]] = []
        self._passes, self._shuffled, self._seed_line = 0, 0, ""

    def install(self) -> None:
        patches = self._journal.patches
        patches.set(np.random, "RandomState", look_alike(np.random, "RandomState", self._constructed))
        patches.around(random.Random, "__init__")(self._constructed)
        patches.around(np.random, "default_rng")(self._default_rng)
        for module in random, np.random, paddle:
            patches.around(module, "seed")(functools.partial(self._seed, module))
        for kind in random.Random, np.random.RandomState:
            patches.around(kind, "seed")(functools.partial(self._seed, None))
        for owner in random, np.random, random.Random, np.random.RandomState, NotedGenerator:
            for name in (name for name in SHUFFLING if hasattr(owner, name)):
                patches.around(owner, name)(
                    functools.partial(self._shuffle, owner if inspect.ismodule(owner) else None)
                )
        patches.around(paddle, "randperm")(functools.partial(self._shuffle, paddle))
        for owner in np.random, np.random.RandomState, NotedGenerator, paddle._C_ops:
            for name in ("gaussian", "uniform") if owner is paddle._C_ops else (*GAUSSIAN, *UNIFORM):
                if hasattr(owner, name):
                    patches.around(owner, name)(functools.partial(self._draw, name in UNIFORM))
        patches.around(fetcher._IterableDatasetFetcher, "__init__")(self._begin_stream)
        for kind in fetcher._MapDatasetFetcher, fetcher._IterableDatasetFetcher:
            patches.around(kind, "fetch")(self._fetch)

    def _constructed(self, construct: Function, generator: Any, /, *arguments: Any, **options: Any) -> None:
        construct(generator, *arguments, **options)
        if not isinstance(generator, random.SystemRandom):
            self._generators[id(generator)] = generator

    def _default_rng(self, make: Function, /, seed: Any = None) -> np.random.Generator:
        if (made := make(seed)) is not seed:
            made = NotedGenerator(made.bit_generator)
            self._generators[id(made)] = made
        return made

    def _seed(self, module: Any, seed: Function, /, *arguments: Any, **options: Any) -> Any:
        if self._loading.seeded is not None:
            self._loading.seeded.add(id(module or arguments[0]))
        elif module is paddle and self._journal.listening:
            self._seed_line = self._journal.here()[1] if self._journal.step() else ""
        return seed(*arguments, **options)

    def _shuffle(self, module: Any, shuffle: Function, /, *arguments: Any, **options: Any) -> Any:
        """A stream shuffles while it is read. Any other data set only augments a sample so."""
        facts = self._journal.conduct.shuffles if self._loading.seeded is None else self._loading.shuffles
        if facts is not None and len(facts) < MOST_FACTS and self._shuffled < MOST_SHUFFLES:
            self._shuffled += 1
            size = _size(next(iter([*arguments[not module :], *options.values()]), 0))
            fact = Shuffle(*self._journal.here(), _state(module or arguments[0]), size, _sampling())
            if size > 3 and not any(
                (each.step, each.line, each.size) == (fact.step, fact.line, size) for each in facts
            ):
                facts.append(fact)
        return shuffle(*arguments, **options)

    def _draw(self, uniform: bool, draw: Function, /, *arguments: Any, **options: Any) -> Any:
        """What a layer draws uniformly makes a mask, like dropout's."""
        drawn, journal = draw(*arguments, **options), self._journal
        wanted = self._inventory.optimizers and max(len(self._drawn), len(journal.conduct.noises)) < MOST_FACTS
        if wanted and journal.listening and not (journal.is_in("update") or (uniform and journal.is_in("forward"))):
            for values in arrays(drawn):
                if values.ndim and np.unique(some := values.flat[:64]).size > 1:
                    self._drawn.append((Noise(*journal.here(), digest(some)[:16], True), len(values)))
        return drawn

    def watching_masks(self) -> Callable[[], bool]:
        """Around a forward pass. The function that is returned tells whether it has drawn from Paddle's generator."""
        before = _state(paddle)

        def drew() -> bool:
            if found := _state(paddle) != before:
                step, line = self._journal.here()
                self._drawn.append((Noise(step, self._seed_line or line, before, False), 0))
            return found

        return drew

    def forget(self) -> None:
        """What has been drawn since the last backward pass was for an evaluation."""
        self._drawn = []

    def backward(self) -> None:
        self._used, self._drawn, self._passes = self._used + self._drawn, [], self._passes + 1

    def update(self, rows: int) -> None:
        """A script may draw the global batch's numbers, at once or rank by rank, and keep only its own."""
        counts = Counter(fact.line for fact, _ in self._used if fact.per_sample)
        own = (fact for fact, length in self._used if length == rows and counts[fact.line] <= self._passes)
        masks = [fact for fact, _ in self._used if not fact.per_sample]
        firsts = {(each.line, each.per_sample): each for each in reversed([*own, *masks[:1]])}
        step = self._journal.step()
        self._journal.add(self._journal.conduct.noises, *(replace(each, step=step) for each in firsts.values()))
        self._used, self._passes, self._shuffled = [], 0, 0

    def _fetch(self, fetch: Function, source: Any, /, *arguments: Any, **options: Any) -> Any:
        """Leaves a `Fetch` on the source. What is drawn for a whole batch, such as its size, may well be common."""
        worker, is_stream = paddle.io.get_worker_info(), isinstance(source, fetcher._IterableDatasetFetcher)
        source.fetches, source.fetched = getattr(source, "fetches", 0) + 1, None
        looks = source.fetches <= FETCHES
        seeded, shuffles = set[int](), vars(source).pop("shuffles", [])
        own = [each() for each in self._generators.valuerefs()[:MOST_GENERATORS]]
        # In a thread, Paddle's generator is the model's too.
        watched = [random, np.random, *filter(None, [worker and paddle, *own])]
        before = [(each, _state(each)) for each in watched] if looks and not is_stream else []

        def read(samples: Any) -> None:
            drawn = {id(each): state for each, state in before if id(each) not in seeded and _state(each) != state}
            listed = samples if source.auto_collate_batch else [samples]
            shared = is_stream and worker and worker.num_workers > 1
            digests = tuple(digest(*contents(each))[:12] for each in itertools.islice(listed, 32 if shared else 0))
            line = callers.definition(type(source.dataset), ("__iter__" if is_stream else "__getitem__",))
            named = str(line) if line and line.owner != callers.PADDLE else ""
            source.fetched = Fetch(worker.id if worker else 0, drawn, named, digests, tuple(shuffles))

        def collating(collate: Function, samples: Any) -> Any:
            if looks:
                read(samples)
            return collate(samples)

        with self._loading.noting(seeded, shuffles if looks and is_stream else None), Patches("capture") as patches:
            patches.set(source, "collate_fn", functools.partial(collating, source.collate_fn or (lambda own: own)))
            return fetch(source, *arguments, **options)

    def _begin_stream(self, begin: Function, source: Any, /, *arguments: Any, **options: Any) -> None:
        source.shuffles = []
        with self._loading.noting(set(), source.shuffles):
            begin(source, *arguments, **options)
