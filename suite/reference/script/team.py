"""Copies of a script that take a step together, one for each shard, and exchange their gradients through here."""

from __future__ import annotations

import concurrent.futures
import queue
import time
from collections.abc import Callable
from typing import Any

from suite.reference.base import Connections
from suite.reference.expected import Expected
from suite.reference.script.protocol import ARGUMENTS, Anchor, CannotRepeatError, Feed, Own, Repeated, Shapes
from suite.schema.record import Failure
from suite.trace import stream
from suite.trace.channel import Channel, Listener

Answer = Callable[[int, Shapes], Anchor]
"""Given a copy's number and what it holds."""
START_SECONDS = 60
"""Allowed in a team's first step, if `timeout` is shorter: its copies start while the ranks are busy."""
POLL = 0.2


class CopyLostError(CannotRepeatError):
    """A copy crashed, left, hung or was killed."""

    def __init__(self, failure: Failure) -> None:
        self.log, self.by_machine, why = failure.log, failure.kind in ("starved", "hung"), failure.message
        if failure.kind == "left" and why[-1].isdigit() and failure.log:  # as argparse does, it has printed its error
            why += f", after printing `{failure.log.splitlines()[-1].strip()}`"
        super().__init__(why if self.by_machine else f"the script cannot run alone: {why.rstrip('.')}. {ARGUMENTS}")


class Team:
    def __init__(self, connections: Connections, size: int) -> None:
        self._connections, self.size, self.steps = connections, size, 0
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
        case = self._connections.case
        patience = max(case.timeout * case.world_size / self.size, 0 if self.steps else START_SECONDS)
        self._join(time.monotonic() + patience)
        for channel in self._channels:
            channel.socket.settimeout(patience)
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

    def _join(self, deadline: float) -> None:
        while len(self._channels) < self.size:
            try:
                self._channels.append(self._joined.get(timeout=POLL))
            except queue.Empty:
                self._inquire(deadline)

    def _inquire(self, deadline: float) -> None:
        """Only the controller sees how a process ended, and what it printed."""
        if failure := self._connections.inquire(self._listener.address, time.monotonic() >= deadline):
            raise CopyLostError(failure)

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
        while concurrent.futures.wait(futures, timeout=POLL).not_done:
            self._connections.alive()
        try:
            return [future.result() for future in futures]
        except EOFError as silence:
            deadline = time.monotonic() + (0 if isinstance(silence.__cause__, TimeoutError) else START_SECONDS)
        while True:
            self._inquire(deadline)
            time.sleep(POLL)
