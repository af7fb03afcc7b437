"""Which charts a case gets."""

from __future__ import annotations

from dataclasses import dataclass

from suite.checks import charted
from suite.checks.drift import bits
from suite.report.charts import Axis, Chart, Curve, Grid
from suite.schema.baseline import Baseline
from suite.schema.record import Record
from suite.schema.verdict import CaseVerdict, Finding

MOST_RANKS = 8
BY_LAYER = {
    "gradients": "Error of the gradients",
    "reduction": "Error of the exchanged gradients",
    "update": "Error of the update",
    "buffers": "Error of the buffers",
    "drift": "Change from the baseline",
}


@dataclass(frozen=True)
class TimingChart:
    finding: Finding
    pairs: list[float]
    x: Axis


@dataclass(frozen=True)
class Plots:
    charts: list[Chart]
    timing: TimingChart | None
    grid: Grid | None


def of(case: CaseVerdict, record: Record, baseline: Baseline | None) -> Plots:
    failures = [finding for finding in case.findings if finding.status == "fail"]
    red_step = failures[0].step if failures else None
    moved = baseline is not None and (failures or not bits.same(record.trace, baseline.trace))
    drift = charted.measured("drift", record, baseline) if moved else []
    charts = [_losses(record, baseline, red_step), _change(drift, record.case.steps, red_step)]
    return Plots(list(filter(None, charts)), _timing(case, record), _grid(failures, record, drift))


def _losses(record: Record, baseline: Baseline | None, red_step: int | None) -> Chart | None:
    """The baseline's curves lie beneath the run's, and show round them where the two agree."""
    sides = [("baseline, ", "baseline ", baseline.trace.losses)] if baseline else []
    curves = [
        Curve(f"{name}rank {rank}", f"{style}c{rank % MOST_RANKS}", dict(enumerate(losses)))
        for name, style, by_rank in [*sides, ("", "", record.trace.losses)]
        for rank, losses in list(by_rank.items())[:MOST_RANKS]
    ]
    return Chart.of("Loss", curves, record.case.steps, red_step) if curves else None


def _change(drift: list[charted.Measured], steps: int, red_step: int | None) -> Chart | None:
    """A change that fails is often far too small to see in the loss itself."""
    worst = charted.worst_by_step([each for each in drift if each.kind == "loss"])
    curves = [
        Curve("limit", "limit", {step: each.limit for step, each in worst.items()}),
        Curve("worst rank", "c0", {step: each.error for step, each in worst.items()}),
    ]
    title = "Difference from the baseline's loss"
    return Chart.of(title, curves, steps, red_step, log=True) if any(each.error for each in worst.values()) else None


def _grid(failures: list[Finding], record: Record, drift: list[charted.Measured]) -> Grid | None:
    """Of the first failing check that measures layers, else of the gradients."""
    wrong_first = sorted(failures, key=lambda finding: finding.check == "drift")
    for check in dict.fromkeys([*(each.check for each in wrong_first), "gradients", "reduction"]):
        if check in BY_LAYER and (found := drift if check == "drift" else charted.measured(check, record, None)):
            named = next(((each.step, each.tensor) for each in failures if each.check == check), None)
            return Grid.of(f"{BY_LAYER[check]}, by layer and step", found, named)
    return None


def _timing(case: CaseVerdict, record: Record) -> TimingChart | None:
    finding = case.finding("step_time")
    if not (finding and finding.interval and finding.observed and finding.limit):
        return None
    (low, high), pairs = finding.interval, record.timed.ratios
    return TimingChart(finding, pairs, Axis.linear([1, finding.limit, low, min(high, 3 * finding.observed), *pairs]))
