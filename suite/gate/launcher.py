"""A sweep's jobs under Hydra's launcher, which calls one task function for each.

The basic launcher calls it here. joblib and submitit pickle it, and call it in other processes.
"""

from __future__ import annotations

import contextlib
import functools
import os
import socket
import threading
import time
from collections import defaultdict
from concurrent import futures
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from suite import redaction
from suite.config.composer import Composer
from suite.gate import job, publish
from suite.gate.job import Job, Overlap
from suite.report.progress import Display
from suite.runtime.launch import interrupt
from suite.runtime.launch.servers import Servers
from suite.store import location
from suite.store.tracker import Tracker

HYDRA = "hydra"
"""Hydra's folder within the sweep's."""
AT_ONCE = 4
"""Jobs, under the basic launcher."""
STOP = "stop"
"""A file in the sweep's folder, by which the controller asks jobs in other processes to stop."""


def launch(composer: Composer, jobs: list[Job], servers: Servers, tracker: Tracker, progress: Display) -> None:
    task = TaskFunction(jobs, servers, tracker, progress)
    start = composer.launcher([each.case.overrides for each in jobs], task.sweep / HYDRA, task)
    with task.threads, contextlib.suppress(Abandoned):
        try:
            start()
        except Exception as error:
            said = " ".join(redaction.redacted(str(error)).split())
            ends = said if len(said) < 900 else f"{said[:450]} … {said[-450:]}"  # a job's state, and its last words
            interrupt.request(f"Hydra's launcher failed: {ends}")
        finally:
            _scrub(task.sweep / HYDRA)
    task.over.set()
    for running in task.started.values():
        running.result()
    for each in jobs if task.sent else ():
        task.report(each)


def _scrub(folder: Path) -> None:
    """submitit leaves each job pickled, and `hydra.output_subdir` or a callback saves its config."""
    hidden = redaction.secrets()
    for file in filter(Path.is_file, folder.rglob("*")):
        with contextlib.suppress(OSError):
            text = file.read_bytes().decode(errors="surrogateescape")
            if (shown := redaction.masked(text, hidden)) != text and file.suffix in (".pkl", ".pickle"):
                file.unlink()
            elif shown != text:
                file.write_bytes(shown.encode(errors="surrogateescape"))


class Abandoned(BaseException):
    """Leaves Hydra's launcher, which would catch any `Exception` and go on to the next job."""


class TaskFunction:
    """Runs the job that Hydra names.

    A job leaves cores idle while its reference finishes, and as its processes start and end. So the call returns at
    once, and a small job starts as soon as the ranks of the one before have gone. Jobs end in their order.
    """

    def __init__(self, jobs: list[Job], servers: Servers, tracker: Tracker, progress: Display) -> None:
        self._jobs, self._servers, self._tracker, self._progress = jobs, servers, tracker, progress
        self.sweep = jobs[0].folder.path.parent
        self.threads = ThreadPoolExecutor(AT_ONCE)
        self.started: dict[int, Future[None]] = {}
        self._trained = defaultdict[int, threading.Event](threading.Event)
        self.sent = False
        self.over = threading.Event()

    def __call__(self, config: DictConfig) -> None:
        hydra = HydraConfig.get()
        number, mine = hydra.job.num, self._jobs[hydra.job.num]
        for earlier in self.started.keys() & range(number - AT_ONCE, number):
            self._trained[earlier].wait()
            if earlier == number - AT_ONCE or not _can_overlap(self._jobs[earlier], mine):
                futures.wait([self.started[earlier]])
        if interrupt.reason() or any(each.done() and each.exception() for each in self.started.values()):
            raise Abandoned
        trained, before = self._trained[number], list(self.started.values())[-1:]
        self.started[number] = running = self.threads.submit(self._run, mine, Overlap(trained, before))
        running.add_done_callback(lambda _: trained.set())
        if hydra.callbacks or hydra.job.chdir or hydra.job.env_set:  # which end with the call
            running.result()

    def _run(self, mine: Job, overlap: Overlap) -> None:
        job.run(mine, self._servers, self._tracker, self._progress, overlap)
        overlap.wait_for_earlier()
        self.report(mine)

    def report(self, done: Job) -> None:
        publish.upload_case(self._tracker, done.folder)
        result = done.folder.result()
        self._progress.finished(result.verdict if result else done.verdict("error", reason=publish.NO_RESULT))

    def __reduce__(self) -> tuple[Any, ...]:
        """Only the jobs travel: each process starts its own servers, and finds the store as this one did."""
        if not self.sent:
            self.sent = True
            self._servers.close()
            threading.Thread(target=self._pass_on_interrupt, daemon=True).start()
        return functools.partial, (_run_elsewhere, self._jobs, redaction.found, socket.gethostname(), os.getpid())

    def _pass_on_interrupt(self) -> None:
        while not self.over.wait(0.2):
            if reason := interrupt.reason():
                (self.sweep / STOP).write_text(reason)
                return


def _can_overlap(earlier: Job, later: Job) -> bool:
    """The later one must need little memory, and must not be the same case, whose baseline the earlier may become."""
    first, second = earlier.sources.ours, later.sources.ours
    return second.inspected.small and first.settings != second.settings and all(map(_is_apart, (earlier, later)))


def _is_apart(job: Job) -> bool:
    """Whether it writes nothing that another case could read, and has no miniature or other version to run."""
    case, once = job.case, job.sources.other is None and not job.sources.ours.inspected.setup.traits.script
    return once and case.forks and (case.built_in or case.discard_writes)


def _run_elsewhere(jobs: list[Job], secrets: set[str], host: str, controller: int, config: DictConfig) -> None:
    redaction.found.update(secrets)
    mine = jobs[HydraConfig.get().job.num]
    _follow(mine.folder.path.parent, controller if socket.gethostname() == host else None)
    with contextlib.closing(Servers()) as servers:
        job.run(mine, servers, _tracker(mine.case.tree.workdir), None, Overlap())


@functools.cache
def _tracker(workdir: str) -> Tracker:
    """Jobs only read baselines from it. The controller writes every run."""
    return Tracker(location.uri(Path(workdir)))


@functools.cache
def _follow(sweep: Path, controller: int | None) -> None:
    """Stop when the controller asks, and vanish if it does."""

    def watch() -> None:
        while controller is None or Path(f"/proc/{controller}/exe").exists():
            if (sweep / STOP).exists() and not interrupt.reason():
                interrupt.request((sweep / STOP).read_text())
            time.sleep(0.2)
        os._exit(3)

    if threading.current_thread() is threading.main_thread():
        interrupt.on_signals()
    threading.Thread(target=watch, daemon=True).start()
