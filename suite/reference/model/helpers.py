"""Shards replayed side by side by helper processes, so that none has more to do as the ranks grow in number.

The processes form a tree. Each takes the first shards of its range, and hands half of the rest to each of two others.
Weights travel down, and gradients are summed on their way up.
"""

from __future__ import annotations

import contextlib
import functools
import queue
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from suite.reference.expected import Expected
from suite.schema.case import Case
from suite.schema.messages import Role, Summon
from suite.trace import stream
from suite.trace.arrays import Named
from suite.trace.channel import Address, Channel, Listener
from suite.trace.steps import Snapshot

if TYPE_CHECKING:
    from suite.reference.model.replay import Replay

START_SECONDS = 120


def summoned(
    role: Role, beside: Sequence[int], case: Case, tell: Callable[[Summon], None], alive: Callable[[], None]
) -> list[tuple[Channel, Address]]:
    """One beside each of these ranks. Gives the connection that each made, and where it listens."""
    joined: dict[int, tuple[Channel, Address]] = {}

    def join(channel: Channel) -> None:
        number, address = channel.receive()
        joined[number] = channel, address

    with contextlib.closing(Listener(case.launcher.host, join)) as listener:
        tell(Summon(listener.address, len(beside), tuple(beside), role))
        deadline = time.monotonic() + START_SECONDS
        while len(joined) < len(beside):
            if time.monotonic() > deadline:
                raise TimeoutError(f"the reference's {role} did not start: see its log")
            time.sleep(0.05)
            alive()
    return [joined[number] for number in sorted(joined)]


SHARDS_EACH = 2


@dataclass(frozen=True)
class Order:
    """Forward and backward passes to take. It holds all that they need, so one set of helpers serves any replay."""

    step: int
    shards: range
    weights: Named
    buffers: dict[int, Named]
    loss_scale: float
    run: Snapshot | None
    wide: bool
    """In float64."""

    def of(self, shards: range) -> Order:
        """Only what those shards need. Of the run, that is their random draws."""
        ranks = self.run.ranks if self.run else []
        drawn = [replace(rank, tensors={}, sparse={}) for rank in ranks if rank.position.shard in shards]
        buffers = {shard: each for shard, each in self.buffers.items() if shard in shards}
        return replace(self, shards=shards, buffers=buffers, run=Snapshot(drawn, {}) if drawn else None)


def handed_on(shards: range, own: int = SHARDS_EACH) -> list[range]:
    rest = shards[own:]
    half = -(-len(rest) // (2 * SHARDS_EACH)) * SHARDS_EACH
    return [part for part in (rest[:half], rest[half:]) if part]


class Branches:
    """A process's ends of the connections to those below it."""

    def __init__(self, shards: range, addresses: dict[int, Address], own: int = SHARDS_EACH) -> None:
        """`addresses` has every helper's, by its first shard."""
        self.own = shards[:own]
        self._below = {part: Channel.connect(addresses[part.start]) for part in handed_on(shards, own)}
        for part, channel in self._below.items():
            channel.send((part, addresses))

    def start(self, order: Order) -> None:
        for part, channel in self._below.items():
            stream.send(channel, order.of(part))

    def results(self) -> Iterator[Expected]:
        """In the order of their shards."""
        for part, channel in self._below.items():
            try:
                yield stream.receive(channel)
            except EOFError:
                raise RuntimeError(f"the helper that replays shard {part.start} is gone: see its log") from None


def summon(case: Case, tell: Callable[[Summon], None], alive: Callable[[], None]) -> Branches:
    """Have helpers started, each beside the ranks whose shards it takes."""
    shards = case.mesh.shards
    own = min(SHARDS_EACH, shards - 1)
    firsts = range(own, shards, SHARDS_EACH)
    called = summoned("helper", [first * case.world_size // shards for first in firsts], case, tell, alive)
    return Branches(range(shards), {first: address for first, (_, address) in zip(firsts, called, strict=True)}, own)


def serve(plain: Replay, root: Address, number: int) -> None:
    """A helper's life, until the process above it has gone."""
    first, callers = Channel.connect(root), queue.Queue[Channel]()
    with contextlib.closing(Listener(first.socket.getsockname()[0], callers.put)) as listener:
        first.send((number, listener.address))
        above = callers.get()
    branches, wide = Branches(*above.receive()), functools.cache(plain.in_float64)
    while True:
        try:
            order: Order = stream.receive(above)
        except EOFError:
            return
        replay = wide() if order.wide else plain
        replay.model.load(order.weights)
        # Its shards' own gradients would only sharpen a hint, and would add up on their way to the reference.
        stream.send(above, replace(replay.shared_with(branches, order), own=[]))
