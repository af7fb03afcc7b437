"""Copies of a script that take a step together, one for each shard, and exchange their gradients through here."""

from __future__ import annotations

import concurrent.futures
import queue
from collections.abc import Callable
from typing import Any

from suite.reference.base import Connections
from suite.reference.expected import Expected
from suite.reference.script.protocol import Anchor, CannotRepeatError, Feed, Own, Repeated, Shapes
from suite.trace import stream
from suite.trace.channel import Channel, Listener

Answer = Callable[[int, Shapes], Anchor]
"""Given a copy's number and what it holds."""
LEAST_PATIENCE = 60
"""Seconds. A copy starts while the ranks are busy, and does the work of all of a shard's ranks."""


class Team:
    def __init__(self, connections: Connections, size: int) -> None:
        self._connections, self.size, self.steps = connections, size, 0
        self._patience = max(connections.case.timeout, LEAST_PATIENCE)
        self._joined: queue.Queue[Channel] = queue.Queue()
        self._channels: list[Channel] = []
        self._listener = Listener(connections.case.launcher.host, self._joined.put)
        self._threads = concurrent.futures.ThreadPoolExecutor(size)
        connections.summon(self._listener.address, size)

    def close(self) -> None:
        self._listener.close()
        for channel in self._channels:
            channel.close()
        self._threads.shutdown(wait=False)

    def step(self, feeds: list[Feed], answer: Answer, divisor: int) -> tuple[list[Repeated], Expected]:
        """What each copy gave, and the last exchange between them, which divides their sum by `divisor`."""
        self._channels = self._channels or self._each(lambda number: self._join())
        self._each(lambda number: stream.send(self._channels[number], feeds[number]))
        exchange, self.steps = Expected(), self.steps + 1
        while True:
            said = self._each(lambda number: self._listen(number, answer))
            if all(isinstance(each, Repeated) for each in said):
                return said, exchange
            if not all(isinstance(each, Own) for each in said):
                raise CannotRepeatError("alone, the shards do not take the same number of backward passes")
            exchange = Expected()
            for own in said:
                exchange.add(own.gradients, divisor)
            self._each(lambda number, mean=exchange.gradients: stream.send(self._channels[number], mean))  # type: ignore[misc]

    def _join(self) -> Channel:
        channel = self._joined.get(timeout=self._patience)
        channel.socket.settimeout(self._patience)
        return channel

    def _listen(self, number: int, answer: Answer) -> Own | Repeated:
        channel = self._channels[number]
        while not isinstance(message := stream.receive(channel), Own | Repeated):
            if isinstance(message, CannotRepeatError):
                raise message
            if isinstance(message, Shapes):
                stream.send(channel, answer(number, message))
        return message

    def _each(self, work: Callable[[int], Any]) -> list[Any]:
        futures = [self._threads.submit(work, number) for number in range(self.size)]
        while concurrent.futures.wait(futures, timeout=0.5).not_done:
            self._connections.alive()
        try:
            return [future.result() for future in futures]
        except (EOFError, queue.Empty):
            raise CannotRepeatError("the script cannot run alone: it died or hung. See the copy's log") from None
