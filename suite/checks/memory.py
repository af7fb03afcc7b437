"""Did it get bigger? Peak memory against the baseline's, and growth from step to step."""

from __future__ import annotations

import itertools
from dataclasses import replace

from suite.checks.common import complete
from suite.schema.baseline import Baseline
from suite.schema.record import Rank, Record, Step
from suite.schema.verdict import Finding

MIB = 2**20
LEAST_PEAK_RISE = 32 * MIB
LEAST_GROWTH = 64 * 1024
SETTLING, LEAST_STEPS = 2, 8


def growth(rank: Rank) -> float:
    """Bytes that three steps in four add at least. A cache that fills, or one large allocation, gives zero."""
    if len(steps := _measured(rank)) < LEAST_STEPS:
        return 0.0
    rises = sorted((b.held - a.held) / (b.step - a.step) for a, b in itertools.pairwise(steps[SETTLING:]))
    return max(0.0, rises[len(rises) // 4])


def _measured(rank: Rank) -> list[Step]:
    return rank.later if len(rank.later) >= LEAST_STEPS else [*rank.steps, *rank.later]


def check(record: Record, baseline: Baseline | None) -> list[Finding]:
    if not complete(record):
        return [Finding("memory", "skipped", "the run did not finish")]
    alike = baseline and baseline.hardware == record.hardware and baseline.forked in (None, record.case.forks)
    comparable = baseline if alike else None
    findings = [_peak(record, comparable)] if comparable else []
    findings += [_growth(record, baseline)] if len(_measured(record.ranks[0])) >= LEAST_STEPS else []
    why = f"there is no baseline from this hardware and launcher, and growth needs {LEAST_STEPS} steps"
    return findings or [Finding("memory", "skipped", why, brief=_size(record.peak_memory()))]


def _peak(record: Record, baseline: Baseline) -> Finding:
    peak, then = record.peak_memory(), baseline.peak_memory
    limit = max(then * (1 + record.case.memory.threshold), then + LEAST_PEAK_RISE)
    limit += baseline.lighter_by - record.lighter_by
    rank = max(range(len(record.ranks)), key=lambda number: _measured(record.ranks[number])[-1].peak)
    message = f"peak {_size(peak)}, against {_size(then)} in the baseline"
    passed = Finding("memory", "pass", message, rank=rank, observed=peak, limit=limit, brief=_size(peak))
    return replace(passed, status="fail", brief=f"{_size(peak)}, bigger") if peak > limit else passed


def _growth(record: Record, baseline: Baseline | None) -> Finding:
    worst, rank = max((growth(rank), number) for number, rank in enumerate(record.ranks))
    limit = LEAST_GROWTH + (1 + record.case.memory.threshold) * (baseline.growth if baseline else 0)
    if worst > limit:
        message = f"rank {rank} grows by {worst / MIB:.2f} MiB at every step: is a reference kept?"
        return Finding("memory", "fail", message, rank=rank, observed=worst, limit=limit, brief="grows")
    peak = _size(record.peak_memory())
    return Finding("memory", "pass", f"peak {peak}, and no growth", brief=peak)


def _size(size: int) -> str:
    return f"{size / MIB:.0f} MiB"
