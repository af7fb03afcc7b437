"""submitit learns that a job has died from `sacct` alone, so on a cluster with no accounting it would wait for ever."""

from __future__ import annotations

import subprocess
import time

from submitit.slurm.slurm import SlurmInfoWatcher, SlurmJob

ENDED = {"BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY", "TIMEOUT"}
FORGOTTEN = "no longer in Slurm's queue"
UNKNOWN = "UNKNOWN"
PAUSE = 10
"""Seconds between two questions, which every user of the cluster pays for."""


class QueueWatcher(SlurmInfoWatcher):
    """Asks `squeue` about a job of which `sacct` says nothing."""

    def __init__(self) -> None:
        super().__init__(delay_s=600)
        self._asked: dict[str, tuple[float, dict[str, str] | None]] = {}

    def get_state(self, job_id: str, mode: str = "standard") -> str:
        if (state := super().get_state(job_id, mode)) != UNKNOWN or mode == "cache":
            return state
        array = job_id.partition("_")[0]
        if array not in self._asked or time.monotonic() - self._asked[array][0] > PAUSE:
            self._asked[array] = time.monotonic(), _queue(array)
        states = self._asked[array][1]
        # One dead job ends the sweep, so the others get to finish first.
        return states.get(job_id, FORGOTTEN) if states is not None and ENDED.issuperset(states.values()) else UNKNOWN


def _queue(array: str) -> dict[str, str] | None:
    """The state of each of its jobs. None if Slurm does not answer."""
    command = ["squeue", "--noheader", "--array", "--states=all", "--format=%i %T", f"--jobs={array}"]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)
    except (OSError, subprocess.TimeoutExpired):
        return None
    if done.returncode:
        return {} if "Invalid job id" in done.stderr else None
    return {words[0]: words[1] for words in map(str.split, done.stdout.splitlines()) if len(words) == 2}


def watch_queue() -> None:
    SlurmJob.watcher = QueueWatcher()
