"""Tensors on their way from the ranks to the reference. Each distinct one crosses once, however many ranks hold it."""

from __future__ import annotations

import contextlib
import pickle
import queue
import threading
import weakref
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

import numpy as np

from suite.trace import spill
from suite.trace.arrays import Array, Tensors
from suite.trace.arriving import Arriving, RankGoneError, Sender, parcels
from suite.trace.channel import Address, Channel, Listener
from suite.trace.steps import RankStep, Snapshot


def send(channel: Channel, message: Any) -> None:
    """Any object, with the arrays in it travelling as parcels."""
    buffers: list[pickle.PickleBuffer] = []
    channel.send((pickle.dumps(message, 5, buffer_callback=buffers.append), len(buffers)))
    for parcel in parcels({str(number): np.asarray(each.raw()) for number, each in enumerate(buffers)}):
        channel.send(parcel)
        spill.let_go()


def receive(channel: Channel) -> Any:
    (pickled, count), buffers = channel.receive(), list[Array]()
    while len(buffers) < count:
        buffers += map(spill.kept, channel.receive().values())
    return pickle.loads(pickled, buffers=buffers)


def send_singly(channel: Channel, arrays: Iterable[tuple[str, Array]]) -> None:
    """For a peer that is done with each before it takes the next, and so keeps none."""
    for pair in arrays:
        channel.send(pair)
        spill.let_go()
    channel.send(None)


def receive_singly(channel: Channel) -> Iterator[tuple[str, Array]]:
    while (pair := channel.receive()) is not None:
        yield pair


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

    @property
    def takes_deposits(self) -> bool:
        """Several inboxes share the tensors out only once they have the step's report."""
        return len(self._channels) < 2

    def deposit(self, digest: str, array: Array) -> None:
        """Ahead of the step's report, which then needs only the digest."""
        try:
            for channel in self._channels:
                channel.send(digest)
                if channel.receive():
                    channel.send(array)
        except EOFError:
            self.close()

    def send(self, step: RankStep, tensors: Tensors) -> None:
        """Returns once the reference wants no more of them."""
        by_digest = {step.tensors[key].digest: array for key, array in tensors.items() if key in step.tensors}
        try:
            for number, channel in enumerate(self._channels):
                channel.send(replace(step, draws=()) if number else step)
            for channel in self._channels:  # every rank in the same order, so that none waits in a circle
                more = True
                while more:
                    wanted, more = channel.receive()
                    for parcel in parcels({digest: by_digest[digest] for digest in wanted}):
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


class Report(NamedTuple):
    step: RankStep
    sender: Sender
    deposits: list[Array]
    """Held here, so that they last until the step has been gathered."""


class Inbox:
    """The reference's end. It reads one step ahead, and the ranks wait beyond that, so memory stays flat."""

    def __init__(
        self, host: str, world_size: int, selection: Selection | None = None, others: Sequence[Address] = ()
    ) -> None:
        self._selection, self._others = selection, list(others)
        self._channels: dict[int, Channel] = {}
        self._joined, self._closed = threading.Semaphore(0), False
        self._reported = [queue.SimpleQueue[Report | Exception]() for _ in range(world_size)]
        self._known, self._depositing = weakref.WeakValueDictionary[str, Array](), threading.Lock()
        self._snapshots: queue.SimpleQueue[Snapshot | Exception] = queue.SimpleQueue()
        self._room = threading.Semaphore(1)
        self._deposited = 0
        self.listener = Listener(host, self._join)
        threading.Thread(target=self._read, args=[world_size], daemon=True).start()

    def __iter__(self) -> Iterator[Snapshot]:
        while isinstance(snapshot := self._snapshots.get(), Snapshot):
            self._room.release()
            yield snapshot
            snapshot.complete()
        if not isinstance(snapshot, EOFError):  # such as a want of memory, which must not look like the trace's end
            raise snapshot

    def whole(self) -> list[Snapshot]:
        """The trace to its end, for a reference that begins only then."""
        trace = []
        with contextlib.suppress(RankGoneError):
            for snapshot in self:
                snapshot.complete()
                trace.append(snapshot)
        return trace

    def close(self) -> None:
        """Let the ranks go on alone. They would otherwise wait for a reference that has failed."""
        self._closed = True
        self.listener.close()
        for channel in list(self._channels.values()):
            channel.close()

    def _join(self, channel: Channel) -> None:
        """Each rank has a thread that takes its deposits at once, since other ranks may be waiting for that one."""
        rank = channel.receive()
        self._channels[rank] = channel
        channel.send(self._others)
        self._joined.release()
        if self._closed:
            channel.close()
        try:
            while True:
                self._until_reported(rank, channel).wait()
        except Exception as error:
            self._reported[rank].put(error)

    def _until_reported(self, rank: int, channel: Channel) -> threading.Event:
        deposits = []
        while isinstance(message := channel.receive(), str):  # a digest, and not yet the report
            with self._depositing:
                array = self._known.get(message)
                channel.send(array is None)
                if array is None:
                    array = self._known[message] = spill.sealed(channel.receive())
                    self._deposited += array.nbytes
            deposits.append(array)
        self._reported[rank].put(Report(message, sender := Sender(channel), deposits))
        return sender.dismissed

    def _read(self, world_size: int) -> None:
        for _ in range(world_size):
            self._joined.acquire()
        self.listener.close()
        try:
            while self._room.acquire():
                latest = self._gather()  # held until the next has come, which shares tensors with it
                self._snapshots.put(latest)
        except Exception as error:
            self.close()
            self._snapshots.put(error)

    def _report(self, rank: int) -> Report:
        if isinstance(report := self._reported[rank].get(), Exception):
            raise report
        return report

    def _gather(self) -> Snapshot:
        ranks, arrays, order = {}, Arriving(self._known), range(len(self._reported))
        reports: Iterable[tuple[int, Report]] = enumerate(map(self._report, order))
        if selection := self._selection:
            whole = list(map(self._report, order))
            chosen = zip(whole, selection.of([each.step for each in whole]), strict=True)
            reports = enumerate(each._replace(step=step) for each, step in chosen)
            reports = sorted(reports, key=lambda pair: not selection.is_near(pair[0]))
        for rank, (step, sender, _) in reports:
            ranks[rank] = step
            arrays.take(sender, {held.digest for held in step.tensors.values()}, step.foreseeable)
        with self._depositing:
            arrays.received, self._deposited = arrays.received + self._deposited, 0
        return Snapshot([ranks[rank] for rank in order], arrays)
