"""A model that keeps a cache on disk has no training loop in which to let one rank fill it while the others wait."""

from __future__ import annotations

import fcntl
import os
from dataclasses import replace

from suite.runtime.worker.roles import Assignment
from suite.trace.formats import HALF


def fill_caches(given: Assignment) -> None:
    """The node's first rank builds the model and draws its samples in a child, which leaves only its files behind."""
    with (given.scratch / "rehearsal").open("a") as done:
        fcntl.lockf(done, fcntl.LOCK_EX)
        if os.fstat(done.fileno()).st_size:
            return
        if child := os.fork():
            done.write("" if os.waitpid(child, 0)[1] else "done")
            return
        try:
            _on_cpu(given).program_alone().inspect()
            os._exit(0)
        finally:
            os._exit(1)  # the next rank tries again, and each will meet a lasting error itself


def _on_cpu(given: Assignment) -> Assignment:
    """A forked child cannot use an accelerator."""
    case = given.task.case
    case = replace(case, device="cpu", precision="fp32" if case.precision in HALF else case.precision)
    return replace(given, task=replace(given.task, case=case))
