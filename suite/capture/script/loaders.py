"""The batches that a script takes from Paddle's `DataLoader` or from a thread, labels and augmentations included."""

from __future__ import annotations

import concurrent.futures
import contextlib
import functools
import itertools
import multiprocessing.queues
import os
import pickle
import queue
import select
import signal
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import paddle
from paddle.io.dataloader import dataloader_iter, fetcher

from suite import callers
from suite.capture import layers
from suite.capture.clock import Clock
from suite.capture.script import generators
from suite.capture.script.observations import holders
from suite.capture.taps import Taps
from suite.devices import generator
from suite.patches import Function, Patches
from suite.schema.habits import Fetch
from suite.trace import nests
from suite.trace.arrays import Array
from suite.trace.digests import digest
from suite.trace.steps import LoadedBatch, LoaderId

MOST_BYTES = 2**30
"""Of one rank's batches in one step."""
FINGERPRINT_SECONDS = 10
ITERATORS = dataloader_iter._DataLoaderIterSingleProcess, dataloader_iter._DataLoaderIterMultiProcess


@dataclass(frozen=True)
class Frozen:
    """A tensor of a batch, out of Paddle's hands."""

    values: Array
    dtype: str

    @staticmethod
    def of(leaf: Any) -> Any:
        if not isinstance(leaf, paddle.Tensor):
            return leaf
        return Frozen(layers.array(leaf), layers.dtype_name(leaf))

    @staticmethod
    def thawed(leaf: Any) -> Any:
        return paddle.to_tensor(leaf.values).astype(leaf.dtype) if isinstance(leaf, Frozen) else leaf


@dataclass(frozen=True)
class Receipt:
    """Rides with a batch from the thread or process that made it. Paddle passes on what it does not know."""

    indices: tuple[int, ...] | None = None
    samples: bytes | None = None
    seed: int | None = None
    fetch: Fetch | None = None


def _pickled(value: Any) -> bytes | None:
    with contextlib.suppress(Exception):
        return pickle.dumps(value)
    return None


class Names:
    """Gives each loader its id."""

    def __init__(self) -> None:
        self._ids: weakref.WeakKeyDictionary[Any, LoaderId] = weakref.WeakKeyDictionary()
        self.in_order: list[LoaderId] = []

    def of(self, loader: Any) -> LoaderId:
        """Call it from the tap on `__iter__`."""
        if loader not in self._ids:
            frames = (each for each in callers.outwards() if callers.owner_of(each) != callers.SUITE)
            site = " ".join(map(callers.place, itertools.islice(frames, 2)))
            self._ids[loader] = LoaderId(site, sum(each.site == site for each in self.in_order))
            self.in_order.append(self._ids[loader])
        return self._ids[loader]


class Batches:
    """Stands for a loader's iterator."""

    def __init__(self, loader: Any, take: Callable[[], Any]) -> None:
        self._loader, self._take = loader, take

    def __iter__(self) -> Batches:
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        return self._take()

    next = __next__


def tap_queues(taps: Taps, take: Callable[[LoaderId, functools.partial[Any]], Any]) -> None:
    """A batch that a thread has fetched belongs to the step in which the script takes it from a queue or a future."""

    def get(original: Function, /, *arguments: Any, **options: Any) -> Any:
        own = functools.partial(original, *arguments, **options)
        if not (taps.listening and callers.nearest("queue", "concurrent", "multiprocessing")):
            return own()
        return take(LoaderId(" ".join(callers.places(2)), -1), own)

    taps.patches.set(queue, "SimpleQueue", type("SimpleQueue", (queue.SimpleQueue,), {}))
    for kind in queue.Queue, queue.SimpleQueue, multiprocessing.queues.Queue:
        taps.patches.around(kind, "get")(get)
    taps.patches.around(concurrent.futures.Future, "result")(get)


def is_batch(item: Any) -> bool:
    """And not a queue's mark of its end."""
    return next(holders(item), None) is not None


@dataclass
class _LoaderState:
    """What has become of one loader."""

    data_set: str
    length: int
    epoch: int = -1
    batches: list[LoadedBatch | None] = field(default_factory=list)
    trains: bool = False
    evaluates: bool = False
    just_evaluated: bool = False
    """Its last batch was followed by a forward pass that trained nothing."""


class Loaders:
    """A loader feeds training if a backward pass follows its batch. Those of the others are not kept."""

    def __init__(self, clock: Clock, collates_alike: bool) -> None:
        self.names, self._clock, self._collates_alike = Names(), clock, collates_alike
        self._uses: dict[LoaderId, _LoaderState] = {}
        self._bytes = 0
        self.fresh = True
        """A batch has been taken since the last forward pass that trained; with no loader, a backward pass."""
        self.obstacle = ""
        self.onlooker: Callable[[object, str, int, Receipt | None], None] = lambda *_: None
        """Is told of each batch or end: in which pass through a loader, and of which data set of which length."""

    def install(self, taps: Taps, at_first_batch: Callable[[], object]) -> None:
        for kind in fetcher._MapDatasetFetcher, fetcher._IterableDatasetFetcher:
            taps.patches.around(kind, "fetch")(functools.partial(_with_receipt, self._collates_alike))
        tap_queues(taps, self._from_queue)

        @taps.patches.around(paddle.io.DataLoader, "__iter__")
        def _(iterate: Any, loader: Any) -> Any:
            if not taps.listening:
                return iterate(loader)
            if not self.names.in_order:
                at_first_batch()
            if (name := self.names.of(loader)) not in self._uses:
                with self._clock.paused():
                    self._uses[name] = _LoaderState(*fingerprint(loader.dataset))
            self._uses[name].epoch += 1
            self._uses[name].just_evaluated = False  # a look at one batch, for a summary say, is no evaluation
            iterator = iterate(loader)
            iterator.watched_as = name
            return iterator

        def taken(name: LoaderId | None, batch: Any, receipt: Receipt | None) -> None:
            if name:
                use = self._uses[name]
                self.onlooker((name, use.epoch), use.data_set or name.site, use.length, receipt)
                self._taken(use, batch, receipt)

        def take(original: Any, iterator: Any) -> Any:
            name = getattr(iterator, "watched_as", None) if taps.listening else None
            try:
                batch = original(iterator)
            except StopIteration:
                taken(name, None, None)
                raise
            if not (isinstance(batch, list) and len(batch) == 2 and isinstance(batch[1], Receipt)):
                return batch
            taken(name, *batch)
            return batch[0]

        for kind in ITERATORS:  # never lifted, since workers may go on sending receipts
            Patches("capture").around(kind, "__next__")(take)

    def _from_queue(self, name: LoaderId, get: Callable[[], Any]) -> Any:
        if is_batch(item := get()):
            self._taken(self._uses.setdefault(name, _LoaderState("", 0)), item, Receipt())
        else:
            self._taken(self._uses.get(name), None, None)
        return item

    def _taken(self, use: _LoaderState | None, batch: Any, receipt: Receipt | None) -> None:
        if use is None or use.evaluates:
            return
        if use.just_evaluated and not use.trains:
            use.evaluates, use.batches = True, []
        elif receipt is None:
            use.batches.append(None)
        elif not self.obstacle:
            with self._clock.paused():
                self._keep(use, _pickled(nests.mapped(Frozen.of, batch)), receipt)

    def _keep(self, use: _LoaderState, content: bytes | None, receipt: Receipt) -> None:
        self._bytes += len(content or b"") + len(receipt.samples or b"")
        if content is None or self._bytes > MOST_BYTES:
            why = "cannot be pickled" if content is None else f"take over {MOST_BYTES >> 20} MiB in one step"
            self.obstacle = f"the script's batches {why}"
            return
        where = use.data_set, use.length, use.epoch, receipt.seed
        use.batches.append(LoadedBatch(content, receipt.indices, receipt.samples, generators.save(), *where))
        use.just_evaluated, self.fresh = False, True

    def forward(self, trains: bool) -> None:
        for use in self._uses.values():
            use.just_evaluated = not trains and bool(use.batches)
        self.fresh &= not trains

    def backward(self) -> None:
        for use in self._uses.values():
            use.trains |= any(use.batches)
        self.fresh |= not any(use.trains for use in self._uses.values())

    def peek(self) -> list[LoadedBatch]:
        """The open step's batches."""
        return [batch for use in self._uses.values() if use.trains for batch in use.batches if batch]

    def take_step(self) -> dict[LoaderId, list[LoadedBatch | None]]:
        found = {name: use.batches for name, use in self._uses.items() if use.trains}
        for name in found:
            self._uses[name].batches = []
        self._bytes = 0
        return found


def _with_receipt(alike: bool, fetch: Any, source: Any, indices: Any, *rest: Any, **options: Any) -> Any:
    samples, seed, worker = None, None, paddle.io.get_worker_info()
    if alike:  # every rank's workers take their turns in the same order
        seed = source.turn = getattr(source, "turn", worker.id << 16 if worker else 0) + 1
    with Patches("capture") as patches:
        if source.collate_fn and not getattr(source.collate_fn, "__module__", "").startswith("paddle.io."):
            collate = source.collate_fn

            def keeping(given: Any) -> Any:
                nonlocal samples
                samples = _pickled(given)
                with generators.seeded(seed):
                    return collate(given)

            patches.set(source, "collate_fn", keeping)
        batch = fetch(source, indices, *rest, **options)
    numbers = None
    if isinstance(source, fetcher._MapDatasetFetcher):
        with contextlib.suppress(TypeError, ValueError):  # a sampler may give keys of any kind
            numbers = tuple(map(int, indices if source.auto_collate_batch else [indices]))
    return None if batch is None else [batch, Receipt(numbers, samples, seed, getattr(source, "fetched", None))]


def contents(samples: Any) -> list[Array]:
    """Whatever of them can be digested."""
    leaves = (layers.array(leaf) if isinstance(leaf, paddle.Tensor) else leaf for leaf in nests.leaves(samples))
    return [each for each in map(np.asarray, leaves) if each.dtype != object]


def fingerprint(data_set: Any) -> tuple[str, int]:
    """Of a few samples, augmented alike on every rank, and the length."""
    if isinstance(data_set, paddle.io.IterableDataset) or not hasattr(data_set, "__len__"):
        return "", 0
    length = len(data_set)

    def read() -> str:
        return digest(np.array(length), *contents([data_set[index] for index in (0, length // 2, length - 1)]))

    return in_a_child(read, or_here=paddle.get_device() != "cpu"), length  # its tensors may be on the device


def in_a_child(read: Callable[[], str], or_here: bool = False) -> str:
    """So that no state moves. Empty if it fails or takes too long."""

    def seeded() -> str:
        for seed in generators.SEEDERS:
            seed(0)
        return read()

    reading, writing = os.pipe()
    if not (child := os.fork()):
        try:
            with paddle.base.dygraph.guard(paddle.CPUPlace()):  # as in a loader's worker, which has no device
                os.write(writing, seeded().encode())
        finally:
            os._exit(0)
    os.close(writing)
    ended = bool(select.select([reading], [], [], FINGERPRINT_SECONDS)[0])
    found = os.read(reading, 64).decode() if ended else ""
    os.close(reading)
    with contextlib.suppress(ProcessLookupError, ChildProcessError):
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
    if or_here and ended and not found:
        with contextlib.suppress(Exception), generators.seeded(0), generator.kept(), generator.kept("cpu"):
            found = seeded()
    return found
