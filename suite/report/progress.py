"""A live line on a terminal, and plain lines elsewhere."""

from __future__ import annotations

import contextlib
import time
from collections import Counter
from collections.abc import Iterator

from rich import progress

from suite.report import terminal, wording
from suite.schema.case import MOST_STEPS, Case
from suite.schema.record import Build
from suite.schema.verdict import CaseVerdict

SILENCE = 20
"""Seconds."""


class Display:
    def __init__(self) -> None:
        self._console = terminal.console()
        columns = [
            progress.SpinnerColumn(),
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TimeElapsedColumn(),
        ]
        live = self._console.is_terminal
        self._live = progress.Progress(
            *columns, console=self._console, transient=True, refresh_per_second=4, disable=not live
        )
        self._task = self._live.add_task("starting", total=None)
        self._done = self._total = 0
        self._launches, self._printed = Counter[str](), time.monotonic()

    @contextlib.contextmanager
    def running(self, build: Build, cases: list[CaseVerdict]) -> Iterator[None]:
        self._total = len(cases)
        devices = " and ".join(f"{n} on {name}" for name, n in Counter(case.device.upper() for case in cases).items())
        seen = f"{len(build.gpus)} GPUs seen" if build.gpus else "no GPU seen"
        self._console.print(f"Paddle {build.paddle}, {build.cores} cores, {seen}. Cases: {devices}.")
        with self._live if self._console.is_terminal else contextlib.nullcontext():
            yield

    def launched(self, case: Case, purpose: str) -> None:
        """Without a live line, each launch of a user's code is printed. Quick ones are, after a silence."""
        text = wording.line(f"{case.title}: {purpose}")
        self._live.reset(self._task, total=None if case.steps == MOST_STEPS else case.steps, description=text)
        self._launches[text] += 1
        quick = case.built_in or (purpose == "timing" and self._launches[text] > 1)
        if not self._console.is_terminal and (not quick or time.monotonic() - self._printed > SILENCE):
            self._print(f"  {text}" + (f", launch {self._launches[text]}" if self._launches[text] > 1 else ""))

    def stepped(self, step: int) -> None:
        self._live.update(self._task, completed=step + 1)

    def _print(self, text: str) -> None:
        self._printed = time.monotonic()
        self._console.print(text)

    def finished(self, case: CaseVerdict) -> None:
        self._done += 1
        self._launches.clear()
        self._print(f"[{self._done}/{self._total}] {wording.clean(case.title)}: {case.status}")
