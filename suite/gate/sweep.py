"""A sweep: its jobs under Hydra's launcher, one parent run, and one verdict."""

from __future__ import annotations

import contextlib
import secrets
import shutil
import threading
import time
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path

from hydra.core.hydra_config import HydraConfig

from suite.config import overrides
from suite.errors import UsageError
from suite.gate import job, prepare, publish, relay, remote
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

HYDRA = "hydra"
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
        with progress.running(jobs[0].sources.ours.build, [each.verdict("error") for each in jobs]):
            _launch(request, jobs, servers, tracker, progress)
    servers.close()
    _tidy(sweep)
    planned = [each.verdict("error", reason=publish.NO_RESULT) for each in jobs]
    return publish.finish(tracker, sweep, out, Verdict("error", planned, others.problems, lost=others.lost)), out


def _tidy(sweep: Path) -> None:
    """Hydra makes a folder for each job, in which only a launcher or a callback would write."""
    shutil.rmtree(sweep / LOCKS, ignore_errors=True)
    for folder in [*(sweep / HYDRA).glob("*"), sweep / HYDRA]:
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


def _launch(
    request: prepare.Request, jobs: list[job.Job], servers: Servers, tracker: Tracker, progress: Display
) -> None:
    def finished(done: job.Job) -> None:
        publish.upload_case(tracker, done.folder)
        result = done.folder.result()
        progress.finished(result.verdict if result else done.verdict("error", reason=publish.NO_RESULT))

    def here(mine: job.Job, hand_over: relay.HandOver = lambda: None) -> None:
        if not interrupt.reason():
            progress.started(mine.verdict("error"), mine.case.steps)
            job.run(mine, servers, tracker, progress.stepped, hand_over)
            hand_over()  # in case it ended before its launch did
            finished(mine)

    if not request.composer.needs_launcher:  # Hydra's basic one would only compose each case again
        relay.run(jobs, here)
        return
    sweep = jobs[0].folder.path.parent
    typed = [list(map(overrides.for_hydra, each.case.overrides)) for each in jobs]
    own_folder = any(overrides.key_of(each) == "hydra.sweep.dir" for each in jobs[0].case.overrides)
    folder = [] if own_folder else [f"hydra.sweep.dir={sweep / HYDRA}"]
    config = request.composer.compose([*jobs[0].case.overrides, *folder])
    if config.hydra.launcher._target_.endswith(".BasicLauncher"):
        basic = request.composer.launcher(config, lambda _: here(jobs[HydraConfig.get().job.num]))
        for returned in basic.launch(typed, 0):
            _ = returned.return_value  # raises what Hydra caught
        return
    servers.close()
    remote.share_log_folder(config.hydra.launcher)
    with _passing_on_interrupts(sweep):
        try:
            request.composer.launcher(config, remote.RemoteTask(jobs)).launch(typed, 0)
        except Exception as error:
            interrupt.request(f"Hydra's launcher failed: {' '.join(str(error).split())[-600:]}")
    for done in jobs:
        finished(done)


@contextlib.contextmanager
def _passing_on_interrupts(sweep: Path) -> Iterator[None]:
    done = threading.Event()

    def watch() -> None:
        while not done.wait(0.2):
            if reason := interrupt.reason():
                (sweep / remote.STOP).write_text(reason)
                return

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        done.set()
