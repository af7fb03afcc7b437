"""From a run to a baseline."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from suite import checks, storage
from suite.baseline import Absence, Baseline, Slowdown
from suite.checks import drift, loosened, memory, step_time
from suite.checks.drift import causes
from suite.record import Record
from suite.verdict import ADVISORY, WAIVABLE, Origin


def objection(record: Record) -> str | None:
    """Why a run can never be a baseline. Judged afresh from the record: a store's tags and metrics can mislead."""
    for finding in checks.judge(record, None):
        wrong = finding.status == "fail" and finding.check not in WAIVABLE
        if wrong or (finding.status == "inconclusive" and finding.check not in ADVISORY):
            return f"{finding.check} {'failed' if wrong else 'is inconclusive'}: {finding.message}"
    return None


def baseline(record: Record, origin: Origin, waived: Iterable[str] = ()) -> Baseline:
    timed, slowdown = record.timed, None
    if len(timed.ratios) >= 2:
        estimate = step_time.paired(timed.ratios, timed.cases)
        if estimate.ratio > 1 + record.case.timing.threshold:
            slowdown = Slowdown(round(estimate.ratio, 3), timed.against)
    return Baseline(
        format=storage.newest(Baseline),
        settings=record.settings,
        origin=origin,
        paddle=record.build.paddle,
        hardware=record.hardware,
        peak_memory=record.peak_memory(),
        growth=max(map(memory.growth, record.ranks)),
        step_time=round(min(record.step_times()), 6),
        launches=[round(launch.seconds, 6) for launch in timed.launches[:5]],
        slowdown=slowdown,
        waived=sorted(waived),
        limits=loosened.limits(record.case),
        forked=record.case.forks,
        repeatable=False if record.spread else record.repeatable or None,
        spread=record.spread,
        inputs=causes.inputs(record) if record.trace.all_kinds else {},  # format 1 digested data in its own way
        single_losses=record.single_losses,
        trace=record.trace,
    )


def absence(settings: dict[str, Any], known: Iterable[tuple[str, dict[str, Any]]]) -> Absence:
    """Name the nearest of the known baselines, and the keys in which it differs."""

    def remoteness(entry: tuple[str, dict[str, Any]]) -> tuple[bool, bool, int]:
        other = entry[1]
        model, strategy = (other.get(key) != settings[key] for key in ("model.name", "strategy.name"))
        return model, strategy, len(drift.differing(settings, other))

    nearest = min((entry for entry in known if entry[1] != settings), key=remoteness, default=None)
    if nearest is None:
        return Absence()
    name, other = nearest
    return Absence(f"no baseline matches; the nearest is {name}: {', '.join(drift.differing(settings, other))}")
