"""A case's plots, as SVG."""

from __future__ import annotations

import io
import math
import warnings
from collections import defaultdict
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from suite import limits
from suite.baseline import Baseline
from suite.checks import drift
from suite.record import Record
from suite.report.wording import clean
from suite.verdict import CaseVerdict, Finding

STYLE = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "font.size": 8.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 9.5,
    "axes.titley": 1.0,
    "axes.formatter.useoffset": False,
    "legend.frameon": False,
    "legend.fontsize": 7.5,
    "lines.linewidth": 1.2,
    "lines.markersize": 3,
}
LIMIT: dict[str, Any] = {"color": "black", "linestyle": "--", "linewidth": 0.9}
ROUND = [1, 2, 5, 10]
MOST_LINES = 8
ZERO = -17
"""Where an error of exactly zero is drawn."""


def svg(figure: Figure) -> str:
    text = io.StringIO()
    with warnings.catch_warnings(action="ignore"):  # about glyphs, which the browser supplies
        figure.savefig(text, format="svg", metadata=dict.fromkeys(["Date", "Creator", "Format", "Type"]))
    return "<svg" + text.getvalue().partition("<svg")[2]


def case(verdict: CaseVerdict, record: Record, baseline: Baseline | None) -> str:
    timing = verdict.finding("step_time")
    with matplotlib.rc_context(STYLE):  # type: ignore[arg-type]
        figure = Figure(figsize=(12, 2.9))
        _losses(figure.add_axes((0.045, 0.15, 0.23, 0.74)), record, baseline)
        _errors(figure.add_axes((0.39, 0.15, 0.21, 0.74)), record)
        if timing and timing.interval:
            _timing(figure.add_axes((0.82, 0.15, 0.17, 0.74)), timing, record)
        return svg(figure)


def _by_step(axes: Axes, title: str) -> None:
    axes.set(title=title, xlabel="step")
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))


def _losses(axes: Axes, record: Record, baseline: Baseline | None) -> None:
    old = baseline.trace if baseline else None
    for rank, losses in list(record.trace.losses.items())[:MOST_LINES]:
        (line,) = axes.plot(losses, label=f"rank {rank}", marker="o" if len(losses) <= 50 else "")
        if old and rank in old.losses:
            allowed = drift.loss_limits(old, rank, drift.floors_of(record, old))
            low, high = (
                [loss + sign * limit for loss, limit in zip(old.losses[rank], allowed, strict=False)]
                for sign in (-1, 1)
            )
            # The edge keeps an envelope visible that is far thinner than a line.
            axes.fill_between(range(len(low)), low, high, color=line.get_color(), alpha=0.2, linewidth=5)
    _by_step(axes, "Loss, over the baseline's envelope" if old else "Loss")
    axes.yaxis.set_major_locator(MaxNLocator(6, steps=ROUND))
    if record.trace.losses:
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1))


def _errors(axes: Axes, record: Record) -> None:
    name = "reduction" if record.promise.reference == "observed" else "gradients"
    points: defaultdict[str, list[tuple[int, float]]] = defaultdict(list)
    tightest = math.inf
    for each in record.comparisons:
        if each.check == name and not limits.is_noise(each):
            exponent = math.log10(min(max(limits.error(each), 10.0**ZERO), 1e3))
            points[clean(each.tensor or "")].append((each.step or 0, exponent))
            tightest = min(tightest, limits.limit(each, record.case.precision, record.promise))
    worst = sorted(points, key=lambda tensor: -max(exponent for _, exponent in points[tensor]))[:MOST_LINES]
    lines = [axes.plot(*zip(*points[tensor], strict=True), marker="o")[0] for tensor in worst]
    for position, line in enumerate(lines):
        line.set_zorder(MOST_LINES + 2 - position)  # the worst on top
    if worst:
        lines.append(axes.axhline(math.log10(tightest), **LIMIT))
        axes.legend(lines, [*(tensor[-30:] for tensor in worst), "limit"], loc="upper left", bbox_to_anchor=(1, 1))
    shown = f", worst {MOST_LINES} of {len(points)} tensors" if len(points) > MOST_LINES else " by tensor"
    _by_step(axes, f"Gradient error{shown}")
    axes.set_yticks([ZERO, -12, -8, -4, 0], ["0", "1e-12", "1e-8", "1e-4", "1"])
    axes.set_ylim(ZERO - 1, 3.5)


def _timing(axes: Axes, finding: Finding, record: Record) -> None:
    if not (finding.interval and finding.observed and finding.limit):
        return
    (low, high), ratio, pairs = finding.interval, finding.observed, record.timed.ratios
    edge = min(high, 3 * ratio)
    axes.axvline(1, color="lightgrey")
    axes.axvline(finding.limit, **LIMIT)
    axes.annotate("limit", (finding.limit, 1.85), (4, 0), textcoords="offset points", fontsize=7.5)
    colour = {"fail": "#cf222e", "pass": "#1a7f37"}.get(finding.status, "#9a6700")
    axes.plot([low, edge], [1.2, 1.2], color=colour, linewidth=2, marker=">" if edge < high else "", markevery=[1])
    axes.plot([ratio], [1.2], "o", color=colour, markersize=7)
    axes.plot(pairs, [0.5] * len(pairs), "|", color="grey", markersize=9)
    axes.set(title="Step time, with its interval", xlabel="times the baseline's", ylim=(0, 2))
    axes.set_yticks([1.2, 0.5], ["ratio", "pairs" if pairs else ""])
    axes.tick_params(axis="y", length=0)
    axes.xaxis.set_major_locator(MaxNLocator(4, steps=ROUND))
    axes.spines["left"].set_visible(False)
