"""Tensors on their way from the ranks to the reference. Each distinct one crosses once, however many ranks hold it."""

from __future__ import annotations

import pickle
import queue
import threading
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Protocol

import numpy as np

from suite.trace import spill
from suite.trace.arrays import Array, Tensors
from suite.trace.channel import Address, Channel, Listener
from suite.trace.steps import RankStep, Snapshot

PARCEL = 4 * 2**20


def _parcels(arrays: dict[str, Array]) -> Iterator[dict[str, Array]]:
    """Small tensors travel together, and large ones alone, so that neither end holds a whole step in memory."""
    parcel, size = {}, 0
    for digest, array in arrays.items():
        parcel[digest], size = array, size + array.nbytes
        if size >= PARCEL:
            yield parcel
            parcel, size = {}, 0
    if parcel:
        yield parcel


def send(channel: Channel, message: Any) -> None:
    """Any object, with the arrays in it travelling as parcels."""
    buffers: list[pickle.PickleBuffer] = []
    channel.send((pickle.dumps(message, 5, buffer_callback=buffers.append), len(buffers)))
    for parcel in _parcels({str(number): np.asarray(each.raw()) for number, each in enumerate(buffers)}):
        channel.send(parcel)
        spill.let_go()


def receive(channel: Channel) -> Any:
    (pickled, count), buffers = channel.receive(), list[Array]()
    while len(buffers) < count:
        buffers += map(spill.kept, channel.receive().values())
    return pickle.loads(pickled, buffers=buffers)


class Outbox:
    """A rank's end. If the reference dies, the rank trains on: the controller reports that."""

    def __init__(self, address: Address, rank: int) -> None:
        self._channels: list[Channel] = []
        addresses = [address]
        try:
            for each in addresses:  # the reference names the other inboxes
                self._channels.append(channel := Channel.connect(each))
                channel.send(rank)
                addresses += channel.receive()
        except (OSError, EOFError):
            self.close()

    def send(self, step: RankStep, tensors: Tensors) -> None:
        by_digest = {held.digest: tensors[key] for key, held in step.tensors.items()}
        try:
            for number, channel in enumerate(self._channels):
                channel.send(replace(step, draws=()) if number else step)
            for channel in self._channels:  # every rank in the same order, so that none waits in a circle
                for parcel in _parcels({digest: by_digest[digest] for digest in channel.receive()}):
                    channel.send(parcel)
                    spill.let_go()
        except EOFError:
            self.close()

    def close(self) -> None:
        while self._channels:
            self._channels.pop().close()


class Selection(Protocol):
    """For an inbox that is one of several."""

    def of(self, ranks: list[RankStep]) -> list[RankStep]:
        """With only the tensors that it reads."""

    def is_near(self, rank: int) -> bool:
        """Such ranks are asked for a tensor before any other."""


class Inbox:
    """The reference's end. It reads one step ahead, and the ranks wait beyond that, so memory stays flat."""

    def __init__(
        self, host: str, world_size: int, selection: Selection | None = None, others: Sequence[Address] = ()
    ) -> None:
        self._selection, self._others = selection, list(others)
        self._channels: dict[int, Channel] = {}
        self._joined, self._closed = threading.Semaphore(0), False
        self._snapshots: queue.SimpleQueue[Snapshot | Exception] = queue.SimpleQueue()
        self._room = threading.Semaphore(1)
        self.listener = Listener(host, self._join)
        threading.Thread(target=self._read, args=[world_size], daemon=True).start()

    def __iter__(self) -> Iterator[Snapshot]:
        while isinstance(snapshot := self._snapshots.get(), Snapshot):
            self._room.release()
            yield snapshot
        if not isinstance(snapshot, EOFError):  # such as a want of memory, which must not look like the trace's end
            raise snapshot

    def close(self) -> None:
        """Let the ranks go on alone. They would otherwise wait for a reference that has failed."""
        self._closed = True
        self.listener.close()
        for channel in list(self._channels.values()):
            channel.close()

    def _join(self, channel: Channel) -> None:
        self._channels[channel.receive()] = channel
        channel.send(self._others)
        self._joined.release()
        if self._closed:
            channel.close()

    def _read(self, world_size: int) -> None:
        for _ in range(world_size):
            self._joined.acquire()
        self.listener.close()
        channels, previous = [self._channels[rank] for rank in range(world_size)], dict[str, Array]()
        try:
            while self._room.acquire():
                snapshot = self._gather(channels, previous)
                previous = snapshot.arrays
                self._snapshots.put(snapshot)
        except Exception as error:
            self.close()
            self._snapshots.put(error)

    def _reports(self, channels: list[Channel]) -> Iterable[tuple[int, RankStep]]:
        steps = (channel.receive() for channel in channels)
        if (selection := self._selection) is None:
            return enumerate(steps)
        return sorted(enumerate(selection.of(list(steps))), key=lambda pair: not selection.is_near(pair[0]))

    def _gather(self, channels: list[Channel], previous: dict[str, Array]) -> Snapshot:
        ranks, arrays, received = {}, {}, 0
        for rank, step in self._reports(channels):
            ranks[rank], digests = step, {held.digest for held in step.tensors.values()}
            arrays.update({digest: previous[digest] for digest in digests & previous.keys()})
            channels[rank].send(digests - arrays.keys())
            while not digests <= arrays.keys():
                parcel = channels[rank].receive()
                received += sum(array.nbytes for array in parcel.values())
                arrays.update({digest: spill.kept(array) for digest, array in parcel.items()})
        return Snapshot([ranks[rank] for rank in sorted(ranks)], arrays, received)
