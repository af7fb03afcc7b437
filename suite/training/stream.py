"""Tensors on their way from the ranks to the reference. Each distinct one crosses once, however many ranks hold it."""

from __future__ import annotations

import contextlib
import queue
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from suite.channel import Address, Channel, Listener
from suite.record import Place
from suite.training.tensors import Array, Cut, Key, Named, Tensors


class Piece(NamedTuple):
    digest: str
    cut: Cut | None


@dataclass(frozen=True)
class Frame:
    """One rank's account of one step; of the evaluation, if `step` is None."""

    step: int | None
    place: Place
    pieces: dict[Key, Piece]
    loss: float | None = None
    terms: int = 0
    overflow: bool = False
    loss_scale: float = 1.0
    description: Any = None


@dataclass(frozen=True)
class Snapshot:
    """Every rank's frame for one step, with the arrays by digest."""

    frames: list[Frame]
    arrays: dict[str, Array]
    received: int = field(default=0, compare=False)

    @property
    def step(self) -> int | None:
        return self.frames[0].step

    def holders(self, key: Key) -> Iterator[tuple[int, Piece]]:
        return ((rank, frame.pieces[key]) for rank, frame in enumerate(self.frames) if key in frame.pieces)

    def held(self, rank: int, kind: str) -> Named:
        pieces = self.frames[rank].pieces
        return {key.name: self.arrays[piece.digest] for key, piece in pieces.items() if key.kind == kind}

    def whole(self, wanted: Callable[[str], bool], group: int | None = None) -> Tensors:
        """Whole tensors of the wanted kinds, each slice from the first rank (of one group) that holds it."""
        slices: dict[Key, dict[Cut | None, Array]] = {}
        for frame in self.frames:
            for key, piece in frame.pieces.items():
                if wanted(key.kind) and group in (None, frame.place.dp):
                    slices.setdefault(key, {}).setdefault(piece.cut, self.arrays[piece.digest])
        return {key: _joined(parts) for key, parts in slices.items()}

    def named(self, kind: str, group: int | None = None) -> Named:
        return {key.name: array for key, array in self.whole(kind.__eq__, group).items()}


def _joined(parts: dict[Cut | None, Array]) -> Array:
    cut, first = next(iter(parts.items()))
    if cut is None:
        return first
    absent = np.zeros_like(first)
    return np.concatenate([parts.get(cut._replace(number=n), absent) for n in range(cut.parts)], cut.axis)


class Outbox:
    """A rank's end. If the reference dies, the rank trains on: the controller reports that."""

    def __init__(self, address: Address, rank: int) -> None:
        self._channel: Channel | None = None
        with contextlib.suppress(OSError, EOFError):
            self._channel = Channel.connect(address)
            self._channel.send(rank)

    def send(self, frame: Frame, tensors: Tensors) -> None:
        if self._channel is None:
            return
        by_digest = {piece.digest: tensors[key] for key, piece in frame.pieces.items()}
        try:
            self._channel.send(frame)
            self._channel.send({digest: by_digest[digest] for digest in self._channel.receive()})
        except EOFError:
            self._channel = None

    def close(self) -> None:
        if self._channel:
            self._channel.close()


class Inbox:
    """The reference's end. It reads one step ahead, and the ranks wait beyond that, so memory stays flat."""

    def __init__(self, host: str, world_size: int) -> None:
        self._channels: dict[int, Channel] = {}
        self._joined, self._closed = threading.Semaphore(0), False
        self._snapshots: queue.Queue[Snapshot | None] = queue.Queue(maxsize=1)
        self.listener = Listener(host, self._join)
        threading.Thread(target=self._read, args=[world_size], daemon=True).start()

    def __iter__(self) -> Iterator[Snapshot]:
        return iter(self._snapshots.get, None)

    def close(self) -> None:
        """Let the ranks go on alone. They would otherwise wait for a reference that has failed."""
        self._closed = True
        self.listener.close()
        for channel in list(self._channels.values()):
            channel.close()

    def _join(self, channel: Channel) -> None:
        self._channels[channel.receive()] = channel
        self._joined.release()
        if self._closed:
            channel.close()

    def _read(self, world_size: int) -> None:
        for _ in range(world_size):
            self._joined.acquire()
        self.listener.close()
        channels, previous = [self._channels[rank] for rank in range(world_size)], dict[str, Array]()
        try:
            while True:
                snapshot = self._gather(channels, previous)
                previous = snapshot.arrays
                self._snapshots.put(snapshot)
        except EOFError:
            pass
        finally:
            self.close()
            self._snapshots.put(None)

    @staticmethod
    def _gather(channels: list[Channel], previous: dict[str, Array]) -> Snapshot:
        frames, arrays, received = [], {}, 0
        for channel in channels:
            frame: Frame = channel.receive()
            digests = {piece.digest for piece in frame.pieces.values()}
            arrays.update({digest: previous[digest] for digest in digests & previous.keys()})
            channel.send(digests - arrays.keys())
            new = channel.receive()
            received += sum(array.nbytes for array in new.values())
            arrays.update(new)
            frames.append(frame)
        return Snapshot(frames, arrays, received)
