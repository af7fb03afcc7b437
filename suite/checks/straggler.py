"""Is there a rank that the others wait for?"""

from __future__ import annotations

import statistics
from dataclasses import dataclass, replace

from suite.checks.common import complete
from suite.schema.baseline import Baseline
from suite.schema.record import Rank, Record
from suite.schema.verdict import Finding

LIMIT = 0.3
"""The share of all step time that the others may lose to one rank."""
LEAST_SECONDS = 0.002
"""A smaller delay per step is jitter."""
KNOWN_MARGIN = 2
"""A rank may lag this many times as long as in the baseline, whose figure is from one launch, on any machine."""
RERUNS = 2


@dataclass(frozen=True)
class Delay:
    rank: int
    share: float
    step: int
    """The first step at which it held the others up."""


def _lost(ranks: list[Rank], rank: int) -> list[float]:
    """At each step but 0, which allocates. Time in the queue for a core is left out, as is a larger shard's due."""
    lost = []
    for by_rank in zip(*(each.steps[1:] for each in ranks), strict=False):
        mine, others = by_rank[rank], by_rank[:rank] + by_rank[rank + 1 :]
        due = max(1, len(mine.samples or ()) / min(len(other.samples or "1") for other in others))
        usual = due * statistics.median(other.own or 0 for other in others)
        lost.append(max(0.0, (mine.own or 0) - mine.queued - usual))
    return lost


def lags(record: Record) -> list[float]:
    """For a baseline: the seconds that the others lose to each rank in a mean step, unless a rerun has cleared it."""
    ranks, launches = range(0 if _inapplicable(record) else len(record.ranks)), [record.ranks, *record.reruns]
    means = ([statistics.fmean(lost) for each in launches if (lost := _lost(each, rank))] for rank in ranks)
    return [round(statistics.median_low(each), 4) for each in means]


def suspect(ranks: list[Rank], baseline: Baseline | None) -> Delay | None:
    """The rank that lags most, of those whose lag the baseline does not account for."""
    steps = list(zip(*(rank.steps[1:] for rank in ranks), strict=False))
    total = sum(max(step.seconds for step in by_rank) for by_rank in steps)
    known, delays = dict(enumerate(baseline.lags if baseline else [])), []
    for rank in range(len(ranks) if total else 0):
        lost = _lost(ranks, rank)
        if sum(lost) - KNOWN_MARGIN * known.get(rank, 0) * len(steps) > max(LIMIT * total, LEAST_SECONDS * len(steps)):
            first = next(by_rank[0].step for by_rank, each in zip(steps, lost, strict=True) if each >= max(lost) / 2)
            delays.append(Delay(rank, sum(lost) / total, first))
    return max(delays, key=lambda delay: delay.share, default=None)


def _inapplicable(record: Record) -> str:
    if record.case.world_size == 1 or record.case.detailed_steps < 3 or not complete(record):
        return "it needs two ranks and three finished steps"
    if any(step.own is None for rank in record.ranks for step in rank.steps):
        return "under this strategy, a rank's own time cannot be told from its waiting"
    return ""


def obstacle(record: Record) -> Finding | None:
    """Why this run cannot be judged, if it cannot."""
    if why := _inapplicable(record):
        return Finding("straggler", "skipped", why)
    if (ranks := record.case.ranks_per_node) > record.build.cores:
        return Finding("straggler", "inconclusive", f"{ranks} ranks share {record.build.cores} cores")
    return None


def check(record: Record, baseline: Baseline | None) -> list[Finding]:
    if found := obstacle(record):
        return [found]
    first = suspect(record.ranks, baseline)
    if first is None:
        known = suspect(record.ranks, None)
        message = f"rank {known.rank} lags, as it does in the baseline" if known else "no rank holds the others up"
        return [Finding("straggler", "pass", message)]
    if not record.reruns:
        message = f"rank {first.rank} was slow, and no rerun was made"
        return [Finding("straggler", "inconclusive", message, rank=first.rank)]
    again = [suspect(ranks, baseline) for ranks in record.reruns]
    confirmed = [delay for delay in again if delay and delay.rank == first.rank]
    if len(confirmed) < RERUNS:
        return [Finding("straggler", "pass", f"rank {first.rank} was slow once, and not in a rerun")]
    delay = confirmed[-1]
    message = f"the other ranks spend {delay.share:.0%} of their time waiting for rank {delay.rank}, also in reruns"
    found = Finding("straggler", "fail", message, delay.step, delay.rank, None, delay.share, LIMIT)
    if record.setup.traits.script and not (baseline and baseline.lags):  # many a script gives rank 0 chores of its own
        found = replace(found, status="inconclusive", message=f"{message}. No baseline says whether that is new")
    return [replace(found, brief=f"rank {delay.rank} lags")]


def warnings(findings: list[Finding]) -> list[str]:
    """Of a lag that is confirmed, and may have been there all along."""
    undecided = (each for each in findings if (each.check, each.status) == ("straggler", "inconclusive"))
    return [f"straggler: {each.message}." for each in undecided if each.observed]
