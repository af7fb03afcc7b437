"""One step's tensors as they reach the reference, by digest. Those that it works out for itself never travel."""

from __future__ import annotations

import threading
from collections.abc import Iterator, MutableMapping

from suite.trace import spill
from suite.trace.arrays import Array
from suite.trace.channel import Channel
from suite.trace.digests import quick

PARCEL = 4 * 2**20


class RankGoneError(EOFError):
    """It left while the reference still wanted tensors of its step. The trace ends before that step."""


def parcels(arrays: dict[str, Array]) -> Iterator[dict[str, Array]]:
    """Small tensors travel together, and large ones alone, so that neither end holds a whole step in memory."""
    parcel, size = {}, 0
    for digest, array in arrays.items():
        parcel[digest], size = array, size + array.nbytes
        if size >= PARCEL:
            yield parcel
            parcel, size = {}, 0
    if parcel:
        yield parcel


class Sender:
    """A rank that has reported a step, and holds still until it is dismissed."""

    def __init__(self, channel: Channel) -> None:
        self._channel, self.dismissed = channel, threading.Event()

    def fetch(self, digests: set[str], more: bool) -> dict[str, Array]:
        """Unless there may be `more` to ask for, this dismisses it."""
        found: dict[str, Array] = {}
        try:
            self._channel.send((digests, more))
            while len(found) < len(digests):
                found |= {digest: spill.sealed(array) for digest, array in self._channel.receive().items()}
        except EOFError:
            if digests:
                raise RankGoneError from None
        if not more:
            self.dismissed.set()
        return found


class Arriving(dict[str, Array]):
    def __init__(self, known: MutableMapping[str, Array]) -> None:
        """`known` has whatever is still held of earlier steps, and what the ranks have deposited."""
        self._known, self.received = known, 0
        self._awaited: dict[str, Sender] = {}
        self._waiting: list[Sender] = []

    def take(self, sender: Sender, digests: set[str], foreseeable: frozenset[str]) -> None:
        """One rank's. It waits while any are awaited: were it to go on and crash, the others would be stopped."""
        self.update({digest: array for digest in digests if (array := self._known.get(digest)) is not None})
        lacking = digests - self.keys()
        later = lacking & foreseeable
        self._awaited = dict.fromkeys(later, sender) | self._awaited
        self._waiting += [sender] if later else []
        self._received(sender.fetch(lacking - later, more=bool(later)))

    def recognised(self, array: Array) -> Array:
        digest = quick(array) if spill.is_large(array) else ""
        if digest in self._awaited and digest not in self:
            self[digest] = self._known[digest] = spill.sealed(spill.copied(array))
        return self[digest] if digest in self else spill.copied(array)

    def __missing__(self, digest: str) -> Array:
        self._received(self._awaited[digest].fetch({digest}, more=True))
        return self[digest]

    def complete(self) -> None:
        for digest in self._awaited.keys() - self.keys():
            self.__missing__(digest)
        self._awaited.clear()
        while self._waiting:
            self._waiting.pop().fetch(set(), more=False)

    def _received(self, arrays: dict[str, Array]) -> None:
        self.received += sum(array.nbytes for array in arrays.values())
        self.update(arrays)
        self._known.update(arrays)
