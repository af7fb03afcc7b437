"""A case's charts, and the way in which every chart is drawn."""

from __future__ import annotations

import contextlib
import io
import math
import os
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, cast

from suite.checks import charted
from suite.checks.drift.curves import of as of_trace
from suite.schema.baseline import Baseline
from suite.schema.case import SHORT
from suite.schema.record import Record
from suite.schema.verdict import Finding

_backend = os.environ.pop("MPLBACKEND", None)  # a notebook names one that the import may refuse
from matplotlib import style  # noqa: E402
from matplotlib.axes import Axes as Axes  # noqa: E402
from matplotlib.figure import Figure as Figure  # noqa: E402

os.environ.update({"MPLBACKEND": _backend} if _backend else {})

GREY, RED = "#7d8590", "#e5484d"
"""Like the ranks' colours, these can be read on a light page and on a dark one."""
RANKS = "#2f81f7", "#e8790c", "#2da44e", "#a371f7", "#db61a2", "#16a5ae", "#b08800", "#8b949e"
LINES: dict[str, dict[str, Any]] = {
    "run": {"linewidth": 1.5, "markersize": 4},
    "baseline": {"linewidth": 8, "markersize": 0, "alpha": 0.3, "solid_capstyle": "round"},
    "limit": {"linewidth": 1, "markersize": 0, "linestyle": (0, (5, 4))},
}
STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "suite",
    "text.parse_math": False,
    "path.simplify_threshold": 0.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
}
ON_THE_PAGE = {"font.size": 13, "font.sans-serif": ["DejaVu Sans", "Helvetica", "Arial"]} | dict.fromkeys(
    ["text.color", "axes.labelcolor", "axes.edgecolor", "xtick.color", "ytick.color", "grid.color"], GREY
)
MOST_DOTS, MOST_TICKS = 30, 5
LARGEST = 1e100
"""Values beyond it are left out, like NaN: their span could overflow."""


@dataclass(frozen=True)
class Curve:
    label: str
    colour: str
    line: str
    """A key of `LINES`."""
    values: Mapping[int, float]
    """By step."""


@dataclass(frozen=True)
class Chart:
    title: str
    curves: list[Curve]
    """For its legend, which the page lays out."""
    svg: str


@contextlib.contextmanager
def styled(settings: Mapping[str, object]) -> Iterator[None]:
    """Whatever the user's matplotlibrc says."""
    with style.context(["default", STYLE, dict(settings)]), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about glyphs that the font lacks
        yield


def of(record: Record, baseline: Baseline | None, drift: list[charted.Measured], red_step: int | None) -> list[Chart]:
    """The baseline's losses lie beneath the run's, and show round them where the two agree."""
    early = red_step if (red_step or 0) < max(SHORT, record.case.detailed_steps) else None
    sides = [("baseline, ", "baseline", baseline.trace.losses)] if baseline else []
    losses = [
        Curve(f"{name}rank {rank}", RANKS[rank % len(RANKS)], line, dict(enumerate(values)))
        for name, line, by_rank in [*sides, ("", "run", record.trace.losses)]
        for rank, values in list(by_rank.items())[: len(RANKS)]
    ]
    found = [by_step("Loss", losses, early)] if losses else []
    if (own := record.trace.curve) and own.steps > SHORT:  # the chart above shows only its first steps
        runs = [("baseline", "baseline", of_trace(baseline.trace))] if baseline else []
        means = [
            Curve(name, RANKS[0], line, {block * each.width: loss for block, loss in enumerate(each.losses)})
            for name, line, each in [*runs, ("this run", "run", own)]
        ]
        found.insert(0, by_step("Smoothed loss", means, red_step))
    worst = charted.worst_by_step([each for each in drift if each.kind == "loss"])
    if any(each.error for each in worst.values()):  # a change that fails is often too small to see in the loss itself
        curves = [
            Curve("limit", GREY, "limit", {step: each.limit for step, each in worst.items()}),
            Curve("worst rank", RANKS[0], "run", {step: each.error for step, each in worst.items()}),
        ]
        found.append(by_step("Difference from the baseline's loss", curves, early, log=True))
    return found


@styled(ON_THE_PAGE)
def by_step(title: str, curves: list[Curve], red_step: int | None, log: bool = False) -> Chart:
    axes, last = _frame(170, "step"), max([1, red_step or 0, *(step for curve in curves for step in curve.values)])
    for curve in curves:
        values = [value if abs(value) < LARGEST else math.nan for value in curve.values.values()]
        marker = "o" if len(values) <= MOST_DOTS else ""
        axes.plot(list(curve.values), values, color=curve.colour, marker=marker, clip_on=False, **LINES[curve.line])
    if log:  # its lowest tick stands for zero
        sizes = [math.log10(y) for curve in curves for y in curve.values.values() if 1 / LARGEST < y < LARGEST] or [0]
        low, high = math.floor(min(sizes)), math.ceil(max(sizes))
        stride = math.ceil((high - low) / (MOST_TICKS - 1)) or 1
        ticks = [10.0**power for power in range(low, high + stride, stride)]
        axes.set_yscale("symlog", linthresh=ticks[0], linscale=stride)
        axes.set(ylim=(0, ticks[-1]), yticks=[0, *ticks])
    else:
        axes.locator_params("y", nbins=MOST_TICKS)
    if red_step is not None:
        _marker(axes, red_step, "first red step", RED, "right" if red_step > 0.8 * last else "center")
    axes.yaxis.set_major_formatter("{x:.6g}")
    axes.locator_params("x", integer=True)
    axes.set_xlim(0, last)
    axes.grid(axis="y", alpha=0.25)
    return Chart(title, curves, _svg(axes))


@styled(ON_THE_PAGE)
def timing(finding: Finding | None, pairs: list[float]) -> list[Chart]:
    if not (finding and finding.interval and finding.observed and finding.limit):
        return []
    axes, colour = _frame(70, "times the baseline's"), {"pass": RANKS[2], "fail": RED}.get(finding.status, RANKS[6])
    axes.plot([finding.interval[0], min(finding.interval[1], 3 * finding.observed)], [1, 1], color=colour, linewidth=3)
    axes.plot(finding.observed, 1, "o", color=colour, markersize=10)
    axes.plot(pairs, [0] * len(pairs), "|", color=GREY, markersize=14)
    axes.axvline(1, color=GREY, linewidth=0.5)
    _marker(axes, finding.limit, "limit", GREY, "center")
    axes.set(ylim=(-0.6, 1.6), yticks=[1, 0] if pairs else [1], yticklabels=["ratio", "pairs"] if pairs else ["ratio"])
    return [Chart("Step time, with its interval", [], _svg(axes))]


def _frame(height: int, label: str) -> Axes:
    """In points, which the page shows as about as many pixels. Fixed margins spare Matplotlib a second pass."""
    width, left, right, below, above = 360, 72, 16, 42, 22
    whole = below + height + above
    figure = Figure(figsize=(width / 72, whole / 72))
    axes = figure.add_axes((left / width, below / whole, (width - left - right) / width, height / whole), xlabel=label)
    axes.locator_params("x", nbins=MOST_TICKS)
    return axes


def _marker(axes: Axes, x: float, label: str, colour: str, side: str) -> None:
    axes.axvline(x, color=colour, clip_on=False, **LINES["limit"])
    axes.text(x, 1.04, label, transform=axes.get_xaxis_transform(), color=colour, ha=side)


def _svg(axes: Axes) -> str:
    """As an element of a page."""
    text, unsigned = io.StringIO(), dict.fromkeys(["Creator", "Date", "Format", "Type"])
    cast(Figure, axes.figure).savefig(text, format="svg", transparent=True, metadata=unsigned)
    return "<svg" + text.getvalue().partition("<svg")[2]
