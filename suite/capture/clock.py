"""Times one step and its phases."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from time import perf_counter

from suite.devices import local
from suite.devices.virtual import streams
from suite.schema.case import Case


class Clock:
    def __init__(self, case: Case, on_phase: Callable[[], None] | None, profiling: bool) -> None:
        """Unless `profiling`, the launch is only timed, and the computation is awaited just around the whole step."""
        self._case, self._on_phase, self._profiling = case, on_phase, profiling
        self._queue: Callable[[], float] = local.queued
        self.start()

    def lighten(self) -> None:
        """For the late steps of a long run, of which only the length is kept."""
        self._profiling, self._queue = False, float

    def start(self) -> None:
        self.phases: defaultdict[str, float] = defaultdict(float)
        self._paused, self._exchange, self._last_gradient = 0.0, 0.0, 0.0
        self.watches_gradients = False
        self._queued = self._queue()
        local.await_computation(self._case)
        self._started = perf_counter()

    def stop(self) -> tuple[float, float]:
        """Seconds of the step, and how many of them passed in the queue for a core."""
        return self.elapsed(), self._queue() - self._queued

    def elapsed(self) -> float:
        local.await_computation(self._case)
        return perf_counter() - self._started - self._paused

    def own(self, seconds: float) -> float | None:
        """The step without the wait that follows the rank's last gradient."""
        return seconds - self._exchange if self.watches_gradients else None

    def gradient_ready(self) -> None:
        self.watches_gradients, self._last_gradient = True, perf_counter()

    @contextlib.contextmanager
    def phase(self, name: str) -> Iterator[None]:
        if self._on_phase:
            with self.paused():
                self._on_phase()
        started, paused = perf_counter(), self._paused
        yield
        if self._profiling:  # or a wait for other ranks would fall into a later phase, and count as work
            local.await_computation(self._case)
        ended = perf_counter()
        self.phases[name] += ended - started - (self._paused - paused)
        if self._last_gradient > started:
            self._exchange += ended - self._last_gradient

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """For the suite's own work in the middle of a step."""
        local.await_computation(self._case)
        started = perf_counter()
        with streams.watching():
            yield
        self._paused += perf_counter() - started
