"""A model that keeps a cache on disk has no training loop in which to let one rank fill it while the others wait."""

from __future__ import annotations

import fcntl
import os

from suite.runtime.worker.roles import Assignment


def fill_caches(given: Assignment) -> None:
    """The node's first rank builds the model and draws its samples in a child, which leaves only its files behind."""
    with (given.scratch / "rehearsal").open("a") as done:
        fcntl.lockf(done, fcntl.LOCK_EX)
        if os.fstat(done.fileno()).st_size:
            return
        if child := os.fork():
            os.waitpid(child, 0)
            done.write("done")
            return
        try:
            given.program_alone().inspect()
        finally:
            os._exit(0)  # the rank will meet any error itself
