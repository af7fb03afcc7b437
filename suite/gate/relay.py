"""A sweep's jobs in order, each starting its verified launch beside the perturbed runs of a small one before it.

One small job leaves a third of two cores idle, as its processes start, wait for each other and end.
"""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from suite.gate.job import Job

HandOver = Callable[[], None]
"""Called after the verified launch. It returns once the job before has finished, so each sees that one's promotion."""


def run(jobs: Sequence[Job], work: Callable[[Job, HandOver], None]) -> None:
    def leg(job: Job, before: Future[None] | None, handed_over: threading.Event) -> None:
        def hand_over() -> None:
            if before:
                before.result()
            handed_over.set()

        try:
            work(job, hand_over)
        finally:
            handed_over.set()

    with ThreadPoolExecutor(2) as threads:
        running = None
        for job, following in itertools.zip_longest(jobs, jobs[1:]):
            running = threads.submit(leg, job, running, handed_over := threading.Event())
            handed_over.wait()
            if running.done() or not (following and _can_share(job) and _can_share(following)):
                running.result()


def _can_share(job: Job) -> bool:
    """Whether it needs little memory, writes nothing that a later case could read, and has no other version to run."""
    case, alone = job.case, job.sources.other is None
    return job.sources.ours.inspected.small and alone and case.forks and (case.built_in or case.discard_writes)
