"""Did it get bigger? Peak memory against the baseline's, and growth from step to step."""

from __future__ import annotations

import itertools

from suite.baseline import Baseline
from suite.checks.common import complete
from suite.record import Rank, Record
from suite.verdict import Finding

MIB = 2**20
LEAST_PEAK_RISE = 32 * MIB
LEAST_GROWTH = 64 * 1024
SETTLING, LEAST_STEPS = 2, 8


def growth(rank: Rank) -> float:
    """Bytes that three steps in four add at least. A cache that fills, or one large allocation, gives zero."""
    if len(rank.steps) < LEAST_STEPS:
        return 0.0
    rises = sorted(later.held - earlier.held for earlier, later in itertools.pairwise(rank.steps[SETTLING:]))
    return float(max(0, rises[len(rises) // 4]))


def check(record: Record, baseline: Baseline | None) -> list[Finding]:
    if not complete(record):
        return [Finding("memory", "skipped", "the run did not finish")]
    threshold, peak = 1 + record.case.memory.threshold, record.peak_memory()
    findings = []
    if record.case.steps >= LEAST_STEPS:
        worst, rank = max((growth(rank), number) for number, rank in enumerate(record.ranks))
        limit = LEAST_GROWTH + threshold * (baseline.growth if baseline else 0)
        if worst > limit:
            message = f"rank {rank} grows by {worst / MIB:.2f} MiB at every step: is a reference kept?"
            findings.append(Finding("memory", "fail", message, None, rank, None, worst, limit))
        else:
            findings.append(Finding("memory", "pass", f"peak {peak / MIB:.0f} MiB, and no growth"))
    if baseline and baseline.hardware == record.hardware:
        limit = max(baseline.peak_memory * threshold, baseline.peak_memory + LEAST_PEAK_RISE)
        rank = max(range(len(record.ranks)), key=lambda number: record.ranks[number].steps[-1].peak)
        message = f"peak {peak / MIB:.0f} MiB, against {baseline.peak_memory / MIB:.0f} MiB in the baseline"
        findings.insert(
            0, Finding("memory", "fail" if peak > limit else "pass", message, None, rank, None, peak, limit)
        )
    why = f"there is no baseline from this hardware, and growth needs {LEAST_STEPS} steps"
    return findings or [Finding("memory", "skipped", why)]
