"""Digests of what a script holds as each update begins. A resumed script must match the unbroken one's at some step."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from suite.capture.holdings import Holdings
from suite.capture.inventory import Inventory
from suite.capture.script.inputs import StepInputs
from suite.patches import Patches
from suite.schema.messages import Marked
from suite.trace.digests import digest, quick
from suite.trace.steps import Local


class Marks:
    def __init__(self, inventory: Inventory, holdings: Holdings, step_inputs: StepInputs) -> None:
        self._inventory, self._holdings, self._step_inputs = inventory, holdings, step_inputs
        self._digests: dict[tuple[str, str], str] = {}

    def _add(self, held: Local) -> None:
        for key, array in held.arrays.items():
            self._digests.setdefault((key.label, key.name), quick(array))

    def holding(self) -> None:
        self._add(self._holdings.values(self._inventory.trained()))
        for optimizer in self._inventory.optimizers:
            self._add(self._holdings.state(optimizer))

    @contextlib.contextmanager
    def receiving(self, optimizer: Any, rate_name: str | None) -> Iterator[None]:
        self.holding()
        if rate_name:
            self._digests["learning rate", rate_name] = digest(np.float32(optimizer.get_lr()).reshape(1))
        # Paddle creates an optimizer's state, and fills it from a checkpoint, only inside its first step.
        with Patches("capture") as patches:
            patches.after(optimizer, "_create_accumulators")(lambda: self._add(self._holdings.state(optimizer)))
            yield

    def take(self, step: int) -> Marked:
        step_inputs, trained = self._step_inputs, self._inventory.trained()
        buffers = {key.name: array for key, array in step_inputs.start.arrays.items() if key.name not in trained}
        self._digests |= {("buffer", name): quick(array) for name, array in buffers.items()}
        if forwards := step_inputs.step.forwards:
            self._digests["random state", ""] = digest(np.frombuffer(forwards[0].generators, np.uint8))
        if batch := next(iter(step_inputs.loaders.peek()), None):
            self._digests["place in the data", ""] = (
                repr(batch.indices) if batch.indices else digest(np.frombuffer(batch.content, np.uint8))
            )
        marked, self._digests = Marked(step, self._digests, step_inputs.observations.saves), {}
        return marked
