"""Copies of a script that take a step together, one for each shard, and exchange their gradients through here."""

from __future__ import annotations

import concurrent.futures
import queue
import time
from collections.abc import Callable, Iterable
from typing import Any, Protocol

from suite.reference.base import Connections
from suite.reference.expected import Expected
from suite.reference.script.protocol import (
    ARGUMENTS,
    Anchor,
    CannotRepeatError,
    Feed,
    Holding,
    Own,
    Received,
    Repeated,
    Shapes,
)
from suite.schema.record import Failure
from suite.trace import spill, stream
from suite.trace.arrays import Array, Named
from suite.trace.channel import Channel, Listener
from suite.trace.count_sketch import CountSketch

START_SECONDS = 60
"""Allowed in a team's first step, if `timeout` is shorter: its copies start while the ranks are busy."""
POLL = 0.2
Met = dict[str, tuple[Array, float]]


class CopyLostError(CannotRepeatError):
    """A copy crashed, left, hung or was killed."""

    def __init__(self, failure: Failure) -> None:
        self.log, self.by_machine, why = failure.log, failure.kind in ("starved", "hung"), failure.message
        if failure.kind == "left" and why[-1].isdigit() and failure.log:  # as argparse does, it has printed its error
            why += f", after printing `{failure.log.splitlines()[-1].strip()}`"
        super().__init__(why if self.by_machine else f"the script cannot run alone: {why.rstrip('.')}. {ARGUMENTS}")


class Answers(Protocol):
    """What the run tells copies, by their numbers and under their names."""

    def anchor(self, number: int, shapes: Shapes) -> Anchor: ...

    def lacking(self, number: int, holding: Holding) -> Iterable[tuple[str, Array]]: ...

    def nearly(self, name: str, sketch: Array) -> tuple[Array, float] | None:
        """The run's gradient, and its distance from this one, if that is too small to matter."""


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

    def step(self, feeds: list[Feed], answers: Answers, divisor: int) -> tuple[list[Repeated], Expected, Expected]:
        """What each copy gave; their last exchange, which divides their sum by `divisor`; and what was `Received`."""
        case = self._connections.case
        patience = max(case.timeout * case.world_size / self.size, 0 if self.steps else START_SECONDS)
        self._join(time.monotonic() + patience)
        for channel in self._channels:
            channel.socket.settimeout(patience)
        self._each(lambda number: stream.send(self._channels[number], feeds[number]))
        exchange, received, self.steps = Expected(), Expected(), self.steps + 1
        while True:
            said = self._each(lambda number: self._listen(number, answers, received))
            if all(isinstance(each, Repeated) for each in said):
                return said, exchange, received
            if not all(isinstance(each, Own) for each in said):
                raise CannotRepeatError("alone, the shards do not take the same number of backward passes")
            exchange = self._exchanged([own.gradients for own in said], answers, divisor)

    def _exchanged(self, shown: list[Named], answers: Answers, divisor: int) -> Expected:
        """Sketches add up. Where their mean is the sketch of the run's gradient, that serves as the mean."""
        of_sketches, exchange = Expected(), Expected()
        for gradients in shown:
            of_sketches.add(_sketches(gradients), divisor)
        met = _met(of_sketches.gradients, answers)
        for gradients in self._each(lambda number: self._whole(number, shown[number], met)):
            exchange.add(gradients, divisor)
        for name, (gradient, apart) in met.items():
            exchange.gradients[name], exchange.unseen[name] = gradient, apart
            exchange.parts[name] = of_sketches.parts[name]
        self._each(lambda number: stream.send_singly(self._channels[number], exchange.gradients.items()))
        return exchange

    def _whole(self, number: int, shown: Named, met: Met) -> Named:
        """All but those that are `met`."""
        channel, wanted = self._channels[number], _sketches(shown).keys() - met.keys()
        stream.send(channel, wanted)
        fetched = {name: spill.sealed(array) for name, array in stream.receive_singly(channel)} if wanted else {}
        return {name: array for name, array in (shown | fetched).items() if name not in met}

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

    def _listen(self, number: int, answers: Answers, received: Expected) -> Own | Repeated:
        channel = self._channels[number]
        while not isinstance(message := stream.receive(channel), Own | Repeated):
            if isinstance(message, CannotRepeatError):
                raise message
            if isinstance(message, Shapes):
                stream.send(channel, answers.anchor(number, message))
            elif isinstance(message, Holding):
                stream.send_singly(channel, answers.lacking(number, message))
            elif isinstance(message, Received):
                met = _met(_sketches(message.gradients), answers)
                received.gradients |= message.gradients | self._whole(number, message.gradients, met)
                received.gradients |= {name: gradient for name, (gradient, _) in met.items()}
                received.unseen |= {name: apart for name, (_, apart) in met.items()}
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


def _sketches(gradients: Named) -> Named:
    return {name: each for name, each in gradients.items() if isinstance(each, CountSketch)}


def _met(sketches: Named, answers: Answers) -> Met:
    return {name: found for name, sketch in sketches.items() if (found := answers.nearly(name, sketch))}
