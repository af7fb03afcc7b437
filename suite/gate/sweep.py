"""A sweep: its jobs under Hydra's launcher, one parent run, and one verdict."""

from __future__ import annotations

import contextlib
import secrets
import shutil
import threading
import time
from datetime import datetime
from pathlib import Path

from suite.errors import UsageError
from suite.gate import launcher, prepare, publish
from suite.report import writing
from suite.report.progress import Display
from suite.runtime.launch import interrupt
from suite.runtime.launch.claims import LOCKS
from suite.runtime.launch.scratch import scratch
from suite.runtime.launch.servers import Servers
from suite.schema import storage
from suite.schema.verdict import Verdict
from suite.store import location
from suite.store.tracker import Tracker

STORE_SECONDS = 22
"""How long a sweep goes on if its store could not be opened at all."""


def run(
    request: prepare.Request, servers: Servers, progress: Display, tracker: Tracker | None = None
) -> tuple[Verdict, Path]:
    """Return the verdict, and the folder that holds the reports."""
    started, first = time.monotonic(), request.cases[0][0]
    stamp = f"{datetime.now():%Y-%m-%d_%H-%M-%S}_{secrets.token_hex(2)}"
    out = _out(request, stamp)
    sweep = out / publish.SWEEPS / stamp
    interrupt.on_signals()
    with scratch() as checkouts:
        others = prepare.other_cases(request, servers, checkouts)
        tracker = tracker or Tracker(location.uri(Path(first.tree.workdir)))
        tracker.opened.add_done_callback(lambda opened: _give_up_soon(started) if opened.exception() else None)
        writing.clear(out)
        jobs = prepare.jobs(request, others, servers, sweep)
        sweep.mkdir(parents=True)
        publish.open_sweep(tracker, sweep)
        with (
            progress.running(jobs[0].sources.ours.build, [each.verdict("error") for each in jobs]),
            publish.following(tracker, [each.folder for each in jobs if each.case.is_long]),
        ):
            launcher.launch(request.composer, jobs, servers, tracker, progress)
    servers.close()
    _tidy(sweep)
    planned = [each.verdict("error", reason=publish.NO_RESULT) for each in jobs]
    return publish.finish(tracker, sweep, out, Verdict("error", planned, others.problems, lost=others.lost)), out


def _tidy(sweep: Path) -> None:
    """Hydra makes a folder for each job, in which only a launcher or a callback would write."""
    shutil.rmtree(sweep / LOCKS, ignore_errors=True)
    for folder in [*(sweep / launcher.HYDRA).glob("*"), sweep / launcher.HYDRA]:
        with contextlib.suppress(OSError):
            folder.rmdir()


def _out(request: prepare.Request, stamp: str) -> Path:
    chosen = {case.out for case, _ in request.cases}
    if len(chosen) > 1:
        raise UsageError("out must be the same for every case: a sweep has one verdict.")
    out = Path(chosen.pop() or Path(request.composer.tree.workdir, "outputs", stamp))
    storage.require_folder(out)
    return out


def _give_up_soon(started: float) -> None:
    reason = "Stopped, because the store cannot be reached."
    timer = threading.Timer(max(0.0, started + STORE_SECONDS - time.monotonic()), interrupt.request, [reason])
    timer.daemon = True
    timer.start()
