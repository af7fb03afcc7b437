"""Is there a rank that the others wait for?"""

from __future__ import annotations

import statistics
from dataclasses import dataclass

from suite.checks.common import complete
from suite.schema.record import Rank, Record
from suite.schema.verdict import Finding

LIMIT = 0.3
"""The share of all step time that the others may lose to one rank."""
LEAST_SECONDS = 0.002
"""A smaller delay per step is jitter."""
RERUNS = 2


@dataclass(frozen=True)
class Delay:
    rank: int
    share: float
    step: int
    """The first step at which it held the others up."""


def suspect(ranks: list[Rank]) -> Delay | None:
    """Step 0 is left out: it allocates. So is time in the queue for a core, and the due of a larger shard."""
    steps = [list(by_rank) for by_rank in zip(*(rank.steps[1:] for rank in ranks), strict=False)]
    total = sum(max(step.seconds for step in by_rank) for by_rank in steps)
    delays = []
    for rank in range(len(ranks) if total else 0):
        lost = []
        for by_rank in steps:
            mine, others = by_rank[rank], by_rank[:rank] + by_rank[rank + 1 :]
            due = max(1, len(mine.samples or ()) / min(len(other.samples or "1") for other in others))
            usual = due * statistics.median(other.own or 0 for other in others)
            lost.append(max(0.0, (mine.own or 0) - mine.queued - usual))
        if sum(lost) > max(LIMIT * total, LEAST_SECONDS * len(steps)):
            first = next(by_rank[0].step for by_rank, each in zip(steps, lost, strict=True) if each >= max(lost) / 2)
            delays.append(Delay(rank, sum(lost) / total, first))
    return max(delays, key=lambda delay: delay.share, default=None)


def obstacle(record: Record) -> Finding | None:
    """Why this run cannot be judged, if it cannot."""
    case = record.case
    if case.world_size == 1 or case.steps < 3 or not complete(record):
        return Finding("straggler", "skipped", "it needs two ranks and three finished steps")
    if any(step.own is None for rank in record.ranks for step in rank.steps):
        return Finding("straggler", "skipped", "under this strategy, a rank's own time cannot be told from its waiting")
    if case.ranks_per_node > record.build.cores:
        return Finding("straggler", "inconclusive", f"{case.ranks_per_node} ranks share {record.build.cores} cores")
    return None


def check(record: Record) -> list[Finding]:
    if found := obstacle(record):
        return [found]
    first = suspect(record.ranks)
    if first is None:
        return [Finding("straggler", "pass", "no rank holds the others up")]
    if not record.reruns:
        message = f"rank {first.rank} was slow, and no rerun was made"
        return [Finding("straggler", "inconclusive", message, rank=first.rank)]
    again = [suspect(ranks) for ranks in record.reruns]
    confirmed = [delay for delay in again if delay and delay.rank == first.rank]
    if len(confirmed) < RERUNS:
        return [Finding("straggler", "pass", f"rank {first.rank} was slow once, and not in a rerun")]
    delay = confirmed[-1]
    message = f"the other ranks spend {delay.share:.0%} of their time waiting for rank {delay.rank}, also in reruns"
    brief = f"rank {delay.rank} lags"
    return [Finding("straggler", "fail", message, delay.step, delay.rank, None, delay.share, LIMIT, brief=brief)]
