"""What the watchers of a script's habits share: their taps, the step, the user's line and the facts so far."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import TypeVar

import numpy as np

from suite import callers
from suite.capture.clock import Clock
from suite.capture.taps import Taps
from suite.schema.habits import Conduct
from suite.trace.digests import digest

MOST_FACTS = 256
T = TypeVar("T")


def short(content: bytes) -> str:
    return digest(np.frombuffer(content, np.uint8))[:16]


class Journal(Taps):
    def __init__(self, clock: Clock, step: Callable[[], int]) -> None:
        super().__init__()
        self.clock, self.step = clock, step
        self.conduct = Conduct(int(os.environ.get("PADDLE_RANK_IN_NODE", 0)))

    def here(self) -> tuple[int, str]:
        return self.step(), self.named(callers.line())

    def named(self, line: callers.Line | None) -> str:
        if line and str(line) not in self.conduct.code:
            self.conduct.code[str(line)] = short("".join(callers.text(line).split()).encode(errors="replace"))
        return str(line or "")

    @staticmethod
    def add(facts: list[T], *new: T) -> None:
        for fact in new:
            if len(facts) < MOST_FACTS and fact not in facts:
                facts.append(fact)
