"""How a script is stopped after its last step, and what it means if it never gets there."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable
from typing import Any, NoReturn

import paddle

from suite.capture import layers
from suite.capture.inventory import Inventory
from suite.capture.reporter import Reporter
from suite.capture.taps import Taps
from suite.record import Effect, Note
from suite.trace.digests import digest

STATIC = "the script builds a static program, whose steps cannot be watched: try model=runner, or a built-in strategy"
UNSEEN = "the script's steps cannot be seen: {}. A step is an eager `backward`, then `step` on a paddle.optimizer class"
UNSEEN_UPDATES = 3
"""Weights may move once or twice without a step, when they are broadcast or loaded."""


class Enough(BaseException):
    """Ends the script. As with KeyboardInterrupt, its `except Exception` lets this through, and `finally` runs."""


class Ending:
    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter
        self.stopped = False
        self._passes, self._moves, self._weights = 0, 0, ""
        self._conclude: Callable[[], None] = lambda: None
        self._deadline: float | None = None

    def enough(self) -> NoReturn:
        """A script that catches the stop, with a bare `except`, is not asked twice."""
        if self.stopped:
            self._leave()
        self.stopped = True
        self.be_patient(self._conclude)
        raise Enough

    def be_patient(self, conclude: Callable[[], None]) -> None:
        """The steps are taken. Whatever the script still does, it is given half of `timeout` between signs of life."""
        waiting, self._conclude = self._deadline is not None, conclude
        self._deadline = time.monotonic() + self._reporter.case.timeout / 2
        if not waiting:
            threading.Thread(target=self._wait, daemon=True).start()

    def renew(self) -> None:
        if self._deadline is not None:
            self.be_patient(self._conclude)

    def _wait(self) -> None:
        while (left := (self._deadline or 0) - time.monotonic()) > 0:
            time.sleep(left)
        self._leave()

    def _leave(self) -> NoReturn:
        self._conclude()
        self._reporter.leave()

    def cannot_watch(self, why: str) -> NoReturn:
        self._reporter.note(Note(Effect.BLOCKS, why, ("completion",)))
        self._reporter.leave()

    def look_out(self, taps: Taps, inventory: Inventory) -> None:
        """For a script that trains out of sight, which would otherwise run to its end."""
        rank = os.getpid()

        @taps.patches.before(paddle.optimizer.Optimizer, "minimize")
        def _() -> None:
            if os.getpid() == rank and not paddle.base.framework.in_dygraph_mode():
                self.cannot_watch(STATIC)

        def backward(*arguments: Any, **options: Any) -> None:
            self._passes += 1
            if self._reporter.step <= 0 and self._passes > 1 and self._passes.bit_count() == 1:
                held = [p for network in inventory.networks() for p in network.parameters() if not p.stop_gradient]
                then, self._weights = self._weights, digest(*(layers.array(p) for p in held if p._is_initialized()))
                self._moves += then not in ("", self._weights)
                if self._moves >= UNSEEN_UPDATES:
                    self.cannot_watch(UNSEEN.format("it changes its weights by other means"))

        for owner in paddle.Tensor, paddle.autograd:
            taps.precede(owner, "backward", backward)

    def raised(self) -> None:
        if not paddle.in_dynamic_mode():
            self.cannot_watch(STATIC)

    def fell_short(self, taken: int, inventory: Inventory) -> NoReturn:
        """The script has ended well, with steps still to take."""
        why = f"The script ended after {taken} of {self._reporter.case.steps} steps: lower steps, or train for longer."
        if not taken:
            self.raised()
            if not self._passes:
                self.cannot_watch(UNSEEN.format("it ended without a backward pass in this process"))
            if self._moves or not inventory.optimizers:
                self.cannot_watch(UNSEEN.format("it changes its weights by other means"))
            why = "The script ended without taking a step: it never called step or minimize on its optimizer."
        self._reporter.note(Note(Effect.EXPLAINS, why, ("completion",)))
        raise SystemExit(0)
