"""What a rank reports of a long run: a few numbers at every step, and what it holds at every `verify.every`."""

from __future__ import annotations

import math
from collections.abc import Callable
from time import time
from typing import Any

from suite.devices import local
from suite.schema.case import Case
from suite.schema.messages import Checked, Digests, Tick
from suite.trace.arrays import is_finite, sketch
from suite.trace.channel import Channel
from suite.trace.kinds import Kind
from suite.trace.steps import Local


class Ticker:
    def __init__(
        self, case: Case, control: Channel, held: Callable[[], Local], digests: Callable[[int, Local], Digests]
    ) -> None:
        self._case, self._control, self._held, self._digests = case, control, held, digests
        self._detailed, self._every = case.detailed_steps, case.verify.every or 1
        self._unchecked: int | None = None
        """The step that has just ended, unless the ranks were compared at it."""
        self._kept: list[Any] = []

    def tick(self, step: int, seconds: float, result: Any) -> None:
        """`result` is the step's `StepResult`."""
        rates = [(key, float(rate)) for key, rate in result.tensors.arrays.items() if key.kind is Kind.LEARNING_RATE]
        numbers: dict[str, tuple[float, ...]] = {f"{key.label} {key.name}": (rate, rate) for key, rate in rates}
        numbers |= result.script.observed if result.script else {}
        self._control.send_soon(Tick(step, time(), seconds, result.loss, result.terms, result.overflow, numbers))
        self._unchecked, self._kept = step if step >= self._detailed else None, []
        if (step + 1) % self._every == 0 or step + 1 == self._case.steps:
            self.check()

    def keep(self) -> None:
        """Before a script overwrites its weights, say with its best ones: the step before may have been its last."""
        if self._unchecked is not None and not self._kept:
            self._kept = self._look(self._unchecked)

    def check(self) -> None:
        """Have the ranks compared, as the latest step left them."""
        self.keep()
        for message in self._kept:
            self._control.send(message)
        self._unchecked, self._kept = None, []

    def _look(self, step: int) -> list[Any]:
        memory, tensors = local.memory(self._case), self._held()
        sketches, non_finite = {}, []
        for key, array in tensors.arrays.items():
            if key.kind in (Kind.WEIGHT, Kind.BUFFER):
                found = sketches[f"{key.label} {key.name}"] = sketch(array)[:3]
            if not (math.isfinite(found[0]) if key.kind is Kind.WEIGHT else is_finite(array)):
                non_finite.append((key.label, key.name))
        return [Checked(step, *memory, tuple(non_finite), sketches), self._digests(step, tensors)]
