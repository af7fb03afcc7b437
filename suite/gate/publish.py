"""From a sweep's folder to the store and the reports, at once or by `suite upload`."""

from __future__ import annotations

import contextlib
import fcntl
import shlex
import threading
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from suite.errors import CannotJudgeError, UsageError
from suite.report import writing
from suite.runtime.launch import interrupt
from suite.schema import storage
from suite.schema.results import CaseFolder
from suite.schema.verdict import Verdict
from suite.store.tracker import Tracker
from suite.vcs import git

if TYPE_CHECKING:
    from suite.store.client import Store

SWEEPS = "sweeps"
PENDING = "pending.json"
"""The verdict of a sweep that the store does not yet hold in full."""
NO_RESULT = "The case left no result."
FIRST_PAUSE, LONGEST_PAUSE = 1.0, 10.0
"""Seconds between two uploads of a long run's metrics. Each holds up ranks that have no core to spare."""


def _parent(store: Store, sweep: Path, started: float | None = None) -> str:
    from suite.store import upload  # imports MLflow, so only on the tracker's thread

    return upload.open_sweep(store, sweep, started)


def open_sweep(tracker: Tracker, sweep: Path) -> None:
    git.ignore(sweep.parents[1], [SWEEPS, *writing.NAMES])
    started = time.time()
    tracker.submit(lambda store: _parent(store, sweep, started))


def upload_case(tracker: Tracker, folder: CaseFolder) -> None:
    def work(store: Store) -> None:
        from suite.store import upload

        upload.upload_case(store, _parent(store, folder.path.parent), folder)

    tracker.submit(work)


@contextlib.contextmanager
def following(tracker: Tracker, folders: list[CaseFolder]) -> Iterator[None]:
    """Meanwhile, the metrics of long runs go to the store."""
    over = threading.Event()

    def work(store: Store) -> None:
        from suite.store import upload

        for folder in folders:
            if folder.metrics.exists():
                upload.upload_metrics(store, folder)

    def follow(pause: float) -> None:
        while not over.wait(pause) and not tracker.submit(work).exception():
            pause = min(LONGEST_PAUSE, 2 * pause)

    if folders:
        threading.Thread(target=follow, args=[FIRST_PAUSE], daemon=True).start()
    try:
        yield
    finally:
        over.set()


def close_killed(tracker: Tracker, sweep: Path) -> int:
    """Long runs whose jobs died with no result. Return how many."""

    def work(store: Store) -> int:
        from suite.store import upload

        found = 0
        for folder in map(CaseFolder, sweep.glob("[0-9]*")):
            with contextlib.suppress(FileNotFoundError, BlockingIOError), folder.metrics.open("r+") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if not folder.result():
                    upload.close_killed(store, folder)
                    found += 1
        return found

    return tracker.do(work)


def finish(tracker: Tracker, sweep: Path, out: Path, planned: Verdict) -> Verdict:
    """`planned` holds what was known before any training, and a stand-in for each case that left no result."""
    folders = [CaseFolder.of(sweep, number) for number in range(len(planned.cases))]
    parent = None
    with contextlib.suppress(CannotJudgeError):
        parent = tracker.do(lambda store: _parent(store, sweep))  # after every upload
        close_killed(tracker, sweep)
    results = [folder.result() for folder in folders]
    cases = [result.verdict if result else blank for result, blank in zip(results, planned.cases, strict=True)]
    found = [*planned.problems, interrupt.reason(), *(result.problem for result in results if result)]
    verdict = replace(Verdict.of(cases, list(dict.fromkeys(filter(None, found))), parent), lost=planned.lost)
    killed = bool(interrupt.reason()) or any(result and result.killed for result in results)

    def close(store: Store) -> None:
        from suite.store import upload

        upload.close_sweep(store, sweep, verdict, written, killed)

    if not tracker.problem:
        written = writing.write(out, verdict, folders)
        with contextlib.suppress(CannotJudgeError):
            tracker.do(close)
    if tracker.problem:
        storage.save(sweep / PENDING, verdict)
        remedy = f"The results are on disk. Upload them later with: {shlex.join(['suite', 'upload', str(out)])}"
        verdict = replace(Verdict.of(cases, [*verdict.problems, tracker.problem, remedy], parent), lost=planned.lost)
        writing.write(out, verdict, folders)
    else:
        (sweep / PENDING).unlink(missing_ok=True)
    return verdict


def upload_pending(tracker: Tracker, out: Path) -> list[Verdict]:
    if not (out / SWEEPS).is_dir():
        raise UsageError(f"{out} is not the `out` folder of a run: it has no {SWEEPS}/.")
    verdicts = []
    for pending in sorted(out.glob(f"{SWEEPS}/*/{PENDING}")):
        sweep, waiting = pending.parent, storage.load(pending, Verdict)
        for number in range(len(waiting.cases)):
            upload_case(tracker, CaseFolder.of(sweep, number))
        # The reports in `out` are the newest sweep's. An earlier one's go in its own folder.
        newest = sweep == max((out / SWEEPS).iterdir())
        planned = replace(waiting, cases=[case.stored_as(None) for case in waiting.cases])
        verdicts.append(finish(tracker, sweep, out if newest else sweep, planned))
        if tracker.problem:
            raise CannotJudgeError(tracker.problem)
    return verdicts
