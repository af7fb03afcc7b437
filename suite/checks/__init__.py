"""Records in, findings out: pure functions."""

from __future__ import annotations

import math
from dataclasses import replace

from suite.checks import against_reference, data, evaluation, integrity, memory, miniature, step_time, straggler
from suite.checks.drift import miniatures
from suite.schema.baseline import Baseline
from suite.schema.record import Effect, Record
from suite.schema.verdict import Finding

MOST_PER_CHECK = 200


def judge(record: Record, baseline: Baseline | None) -> list[Finding]:
    """Every check's findings. Failures come first, by step; within a step, a cause comes before its effects."""
    findings = of_training(record)
    if small := record.miniature:
        findings = miniature.joined(findings, small, of_training(small))
    by_check = [
        integrity.resume(record),
        _unless_unverified(record, miniatures.check(record, baseline)),
        step_time.check(record, baseline),
        memory.check(record, baseline),
        straggler.check(record, baseline),
    ]
    findings = miniature.shortfall(record, baseline, [*findings, *_listed(record, by_check)])
    return _diagnosed(record, baseline, sorted(findings, key=_importance))


def of_training(record: Record) -> list[Finding]:
    """The checks that judge one launch by itself: the verified one, or a script's miniature."""
    replicas = _unless_unverified(record, integrity.replicas(record))
    at_start = any(divergence.step < 0 for divergence in record.divergences)
    by_rate = replicas[0].message.startswith(integrity.RATES_DIFFER)
    by_check = [
        integrity.completion(record),
        replicas if at_start else [],
        _unless_unverified(record, data.check(record)),
        integrity.finite(record),
        *(against_reference.check(record, name) for name in ("loss", "reduction", "gradients", "buffers")),
        replicas if by_rate else [],
        against_reference.check(record, "update"),
        [] if at_start or by_rate else replicas,
        against_reference.check(record, "inference"),
        evaluation.check(record),
        integrity.rewrite(record),
    ]
    return _listed(record, by_check)


def _listed(record: Record, by_check: list[list[Finding]]) -> list[Finding]:
    return [_storable(finding) for found in by_check for finding in _explained(record, found)[:MOST_PER_CHECK]]


def _diagnosed(record: Record, baseline: Baseline | None, findings: list[Finding]) -> list[Finding]:
    """The first failure carries the first layer that differs, unless that was found against another baseline."""
    first = findings[0]
    found = (record.miniature if first.miniature and record.miniature else record).diagnosis
    if not found or (first.status, first.step) != ("fail", found.step):
        return findings
    if found.against is not None and (baseline is None or baseline.origin.name != found.against):
        return findings
    return [replace(first, layer=found.layer, site=found.site), *findings[1:]]


def _unless_unverified(record: Record, found: list[Finding]) -> list[Finding]:
    first = found[0]
    note = record.noted(Effect.UNVERIFIED, first.check)
    if note is None or (first.status == "fail" and (first.step or 0) < note.step):
        return found
    seen = f". As measured, {first.message}" if first.status == "fail" else ""
    return [Finding(first.check, "inconclusive", f"{note.why.rstrip('.')}{seen}", brief="undecided")]


def _explained(record: Record, found: list[Finding]) -> list[Finding]:
    """Add to a check's first failure what the ranks saw that would cause it."""
    if found and found[0].status == "fail" and (cause := record.noted(Effect.REMARK, found[0].check)):
        stop = "" if found[0].message.endswith("?") else "."
        return [replace(found[0], message=f"{found[0].message}{stop} {cause.text}"), *found[1:]]
    return found


def _importance(finding: Finding) -> tuple[int, float]:
    if finding.status == "fail":
        return finding.miniature, math.inf if finding.step is None else finding.step
    return 2, 0


def _storable(finding: Finding) -> Finding:
    """JSON has no NaN or infinity."""
    observed, limit = (v if v is not None and math.isfinite(v) else None for v in (finding.observed, finding.limit))
    return replace(finding, observed=observed, limit=limit)


def loss_gap(record: Record) -> float | None:
    """The figure that Paddle's own harness judges by."""
    gaps = [abs(run - single) for run, single in zip(record.mean_losses(), record.single_losses, strict=False)]
    return max(gaps) if gaps and all(map(math.isfinite, gaps)) else None
