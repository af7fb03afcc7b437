"""Jobs under a Hydra launcher that runs them in other processes, as joblib and submitit do."""

from __future__ import annotations

import contextlib
import functools
import os
import socket
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from suite.gate import job
from suite.runtime.launch import interrupt
from suite.runtime.launch.servers import Servers
from suite.store import location
from suite.store.tracker import Tracker

STOP = "stop"
"""A file in the sweep's folder, by which the controller asks its jobs to stop."""


@dataclass(frozen=True)
class RemoteTask:
    """Hydra's task function. It is pickled to disk, so it holds no tracking URI: that may hold a password."""

    jobs: list[job.Job]
    host: str = field(default_factory=socket.gethostname)
    controller: int = field(default_factory=os.getpid)

    def __call__(self, config: DictConfig) -> None:
        mine = self.jobs[HydraConfig.get().job.num]
        here = socket.gethostname() == self.host
        if not (here and os.getpid() == self.controller):
            _follow(mine.folder.path.parent, self.controller if here else None)
        with contextlib.closing(Servers()) as servers:
            job.run(mine, servers, _tracker(mine.case.tree.workdir))


def share_log_folder(launcher: DictConfig) -> None:
    """submitit makes a job's own folder only after sbatch returns, and Slurm fails a job that starts without it.

    Its files are named by job, so one folder serves them all.
    """
    if "submitit_folder" in launcher:
        launcher.submitit_folder = launcher.submitit_folder.removesuffix("/%j")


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
