"""A live line on a terminal, and one plain line for each finished case everywhere."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterator

from rich import progress

from suite.report import terminal, wording
from suite.schema.record import Build
from suite.schema.verdict import CaseVerdict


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

    @contextlib.contextmanager
    def running(self, build: Build, cases: list[CaseVerdict]) -> Iterator[None]:
        self._total = len(cases)
        devices = " and ".join(f"{n} on {name}" for name, n in Counter(case.device.upper() for case in cases).items())
        seen = f"{len(build.gpus)} GPUs seen" if build.gpus else "no GPU seen"
        self._console.print(f"Paddle {build.paddle}, {build.cores} cores, {seen}. Cases: {devices}.")
        with self._live if self._console.is_terminal else contextlib.nullcontext():
            yield

    def started(self, case: CaseVerdict, steps: int) -> None:
        self._live.reset(self._task, total=steps, description=wording.clean(case.title))

    def stepped(self, step: int) -> None:
        self._live.update(self._task, completed=step + 1)

    def finished(self, case: CaseVerdict) -> None:
        self._done += 1
        self._console.print(f"[{self._done}/{self._total}] {wording.clean(case.title)}: {case.status}")
