"""The batches and random state of an unbroken launch, which a resumed one is then given.

Each way by which data comes in is a track: a line that reads a loader or a queue, or makes a tensor, or the model's
forward pass. A resumed script may skip batches or read ahead, so a track is played from as far before the first update
as that script was seen to read of it.
"""

from __future__ import annotations

import contextlib
import functools
import pickle
import random
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle.distributed.fleet.meta_parallel import get_rng_state_tracker

from suite import callers
from suite.capture.script import generators
from suite.capture.script.loaders import Batches, Frozen, is_batch, tap_queues
from suite.capture.script.sources import DataSources
from suite.capture.taps import Taps
from suite.devices import generator
from suite.patches import Function, look_alike
from suite.trace import nests
from suite.trace.steps import CallSite, Intake, LoaderId

MOST_BYTES = 2**28
"""Of one track. A longer one is not played."""
FORWARD, UPDATE = "forward", "update"


class Item(NamedTuple):
    content: bytes | None
    """None is the end of an epoch."""
    states: bytes


class RandomState:
    """Of the global generators, of Fleet's, and of those that the script has made and still holds."""

    def __init__(self, taps: Taps) -> None:
        self._made: defaultdict[str, list[Any]] = defaultdict(list)

        def keep(generator: Any) -> Any:
            if taps.listening and (frame := callers.nearest("random")):
                self._made[callers.place(frame)].append(generator)
            return generator

        def construct(initialise: Function, generator: Any, /, *arguments: Any, **options: Any) -> None:
            initialise(generator, *arguments, **options)
            keep(generator)

        taps.patches.around(np.random, "default_rng")(lambda make, *given, **named: keep(make(*given, **named)))
        taps.patches.around(random.Random, "__init__")(construct)
        for name in "Generator", "RandomState":
            taps.patches.set(np.random, name, look_alike(np.random, name, construct))

    def _own(self) -> Iterator[tuple[tuple[str, int], Any]]:
        for line, made in self._made.items():
            # NumPy's take no weak reference. The three are the list's, the loop's and the call's.
            made[:] = [each for each in made if sys.getrefcount(each) > 3]
            kept = (each for each in made if not isinstance(each, random.SystemRandom))
            yield from (((line, number), getattr(each, "bit_generator", each)) for number, each in enumerate(kept))

    def save(self) -> bytes:
        own = {key: each.__getstate__() for key, each in self._own()}
        tracker = get_rng_state_tracker()
        return pickle.dumps((generators.save(), own, tracker.get_states_tracker() if tracker.states_ else {}))

    def restore(self, saved: bytes, of_paddle: bool = True) -> None:
        shared, own, tracked = pickle.loads(saved)
        for key, each in self._own():
            if key in own:
                each.__setstate__(own[key])
        if tracked and of_paddle:
            get_rng_state_tracker().set_states_tracker(tracked)
        generators.restore(shared if of_paddle else pickle.dumps((*pickle.loads(shared)[:2], generator.state())))


class Tape(DataSources):
    def __init__(self, records: bool, given: bytes | None, cues: dict[str, int]) -> None:
        """`cues` say how many of each track's batches come before the first that is to be played."""
        self.taken = Counter[str]()
        self.sizes: set[int] = set()
        """Of the batches that the model was trained on."""
        self._records, self._bytes = records, Counter[str]()
        self._tracks: defaultdict[str, list[Item]] = defaultdict(list)
        self._playing: dict[str, Iterator[Item]] = {}
        self._at_restart: Item | None = None
        if given:
            tracks, self.sizes = pickle.loads(given)
            for name, items in tracks.items():
                places = [place for place, item in enumerate(items) if item.content is not None]
                if 0 <= cues.get(name, -1) < len(places):
                    self._playing[name] = iter(items[places[cues[name]] :])
            self._at_restart = tracks[UPDATE][cues[UPDATE] - 1] if cues.get(UPDATE) else None

    def recorded(self) -> bytes:
        whole = {name: items for name, items in self._tracks.items() if self._bytes[name] <= MOST_BYTES}
        return pickle.dumps((whole, self.sizes))

    def install(self, taps: Taps) -> None:
        self.random = RandomState(taps)
        super().install(taps)
        tap_queues(taps, self._from_queue)

        @taps.patches.around(paddle.io.DataLoader, "__iter__")
        def _(iterate: Function, loader: Any) -> Any:
            if not taps.listening:
                return iterate(loader)
            track = f"loader {' '.join(callers.places(2))}"
            own = functools.cache(lambda: iterate(loader))
            if track not in self._playing:
                own()  # its thread begins to read ahead now
            return Batches(loader, lambda: self.through(track, lambda: next(own())))

        def restart() -> None:
            """For what the script draws before it takes its first batch."""
            if self._at_restart and not self.taken[UPDATE]:
                self.random.restore(self._at_restart.states, of_paddle=False)

        taps.patches.after(paddle.optimizer.Optimizer, "set_state_dict")(restart)

    def through(self, track: str, own: Callable[[], Any] = tuple) -> Any:
        """What the script takes next from a track: the unbroken launch's if that is played, and else its own."""
        if item := next(self._playing.get(track, iter(())), None):
            self.random.restore(item.states)
            if item.content is None:
                raise StopIteration
            value = nests.mapped(Frozen.thawed, pickle.loads(item.content))
        else:
            try:
                value = own()
            except StopIteration:
                self._keep(track, None)
                raise
            self._keep(track, value)
        self.taken[track] += 1
        return value

    def _keep(self, track: str, value: Any) -> None:
        if not self._records or self._bytes[track] > MOST_BYTES:
            return
        try:
            item = Item(None if value is None else pickle.dumps(nests.mapped(Frozen.of, value)), self.random.save())
        except (pickle.PicklingError, TypeError, AttributeError):
            self._bytes[track] += MOST_BYTES + 1
        else:
            self._bytes[track] += len(item.content or b"") + len(item.states)
            self._tracks[track].append(item)

    def _from_queue(self, name: LoaderId, get: Callable[[], Any]) -> Any:
        """Only the script knows how its thread marks the end of an epoch."""
        own = get()
        return self.through(f"queue {name.site}", lambda: own) if is_batch(own) else own

    def passing(self, site: CallSite, own: Callable[[], Intake]) -> Any:
        """Only a batch is given: a weight average that is made into a tensor stays as it is."""
        if site.route not in ("array", "rows"):
            return None
        mine = own().values
        with contextlib.suppress(StopIteration):
            theirs = self.through(f"array {' '.join(site.lines[:2])}", lambda: mine)
            alike = (theirs.dtype, theirs.ndim) == (mine.dtype, mine.ndim)
            if theirs is not mine and alike and len(np.atleast_1d(theirs)) in self.sizes:
                return theirs
        return None
