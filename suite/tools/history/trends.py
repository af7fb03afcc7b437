"""Series over commits, in the terminal and as a plot."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from suite.checks.common import count
from suite.report import terminal
from suite.report.charts import Axes, Figure, styled
from suite.report.wording import clean
from suite.tools.history.change_points import FEWEST, Change
from suite.tools.history.series import LEAST, LOSS, MEMORY, PAIRED, TIMED, VERIFIED, Series, Track

MEASURES = {
    PAIRED: ("step time, paired", "x", 1.0),
    TIMED: ("step time, timed", " ms", 1e3),
    VERIFIED: ("step time, verified", " ms", 1e3),
    MEMORY: ("peak memory", " MiB", 2.0**-20),
    LOSS: ("last loss", "", 1.0),
}
"""By metric: its name, its unit, and the factor that gives that unit."""
BARS, MOST_BARS = "▁▂▃▄▅▆▇█", 40
MOST_PLOTTED, MOST_TICKS = 60, 8
STYLE = {
    "font.size": 8.5,
    "axes.titlelocation": "left",
    "axes.titlesize": 9.5,
    "axes.titley": 1.0,
    "lines.linewidth": 1.2,
    "lines.markersize": 3,
}


def show(found: Sequence[Series]) -> None:
    screen = terminal.console()
    for series in found:
        screen.print(clean(f"\n{series.title}"), style="bold")
        screen.print(clean(_setting(series)), style="dim")
        bars = BARS if screen.encoding.startswith("utf") else "_.-~=+*#"
        rows = [
            [MEASURES[track.metric][0], *(_amount(track, track.values[end]) for end in (0, -1)), _spark(track, bars)]
            for track in series.tracks
        ]
        terminal.table(["measure", "first", "last", "over commits"], rows)
        changes = [(track, change) for track in series.tracks for change in track.changes]
        for track, change in changes:
            screen.print(clean(_sentence(series, track, change)), style="red" if change.size > 0 else "green")
        if not changes:
            screen.print("No change point." if len(series.points) >= FEWEST else "Too few commits for a change point.")


def _setting(series: Series) -> str:
    points = series.points
    builds = ", then ".join(dict.fromkeys(point.paddle for point in points))
    span = " to ".join(dict.fromkeys([points[0].label, points[-1].label]))
    return f"{series.hardware}; Paddle {builds}; {count(sum(len(point.runs) for point in points), 'run')}, {span}"


def _amount(track: Track, value: float) -> str:
    _, unit, factor = MEASURES[track.metric]
    return f"{value * factor:.{6 if track.metric == LOSS else 3 if value * factor < 1000 else 5}g}{unit}"


def _range(track: Track) -> tuple[float, float]:
    """At least twice the smallest change that is reported, so that a flat series looks flat."""
    low, high = min(track.values), max(track.values)
    middle = (low + high) / 2
    half = max((high - low) / 2, LEAST[track.metric] * (abs(middle) or 1))
    return middle - half, middle + half


def _spark(track: Track, bars: str) -> str:
    low, high = _range(track)
    medians = [np.median(part) for part in np.array_split(track.values, min(len(track.values), MOST_BARS))]
    return "".join(bars[round((value - low) / (high - low) * (len(bars) - 1))] for value in medians)


def _size(change: Change) -> str:
    return f"{change.size:+.{0 if abs(change.size) >= 0.1 else 1}%}"


def _sentence(series: Series, track: Track, change: Change) -> str:
    first, last = (series.points[track.at[position]] for position in (change.first, change.last))
    earlier = series.points[track.at[max(change.first - 1, 0)]]
    where = f"at {last.label}"
    if first is not last:
        where = f"creeping over {change.last - change.first + 1} commits, from {first.label} to {last.label}"
    upgrade = f", with Paddle {earlier.paddle} to {last.paddle}" if earlier.paddle != last.paddle else ""
    levels = f"{_amount(track, change.before)} to {_amount(track, change.after)}"
    return f"{MEASURES[track.metric][0]}: {_size(change)} ({levels}) {where}{upgrade}"


def plot(found: Sequence[Series], path: Path) -> int:
    """A row for each series, those with a change first. Returns how many there was room for."""
    rows = sorted(found, key=lambda series: not any(track.changes for track in series.tracks))[:MOST_PLOTTED]
    columns = max(len(series.tracks) for series in rows)
    with styled(STYLE):
        figure = Figure(figsize=(max(9, 3.4 * columns), 2.9 * len(rows)), layout="constrained")
        for series, row in zip(rows, figure.subfigures(len(rows), squeeze=False).flat, strict=True):
            row.suptitle(clean(f"{series.title}  ({_setting(series)})"), x=0.005, ha="left", fontweight="bold")
            for number, track in enumerate(series.tracks, 1):
                _draw(row.add_subplot(1, columns, number), series, track)
        figure.savefig(path)
    return len(rows)


def _draw(axes: Axes, series: Series, track: Track) -> None:
    name, unit, factor = MEASURES[track.metric]
    axes.plot(track.at, np.multiply(track.values, factor), marker="o", color="steelblue")
    for change in track.changes:
        colour = "crimson" if change.size > 0 else "seagreen"
        first, last = track.at[change.first] - 0.5, track.at[change.last] + 0.5
        axes.axvspan(first, last, color=colour, alpha=0.15, linewidth=0)
        top = axes.get_xaxis_transform()
        axes.text((first + last) / 2, 0.98, _size(change), transform=top, color=colour, ha="center", va="top")
    low, high = np.multiply(_range(track), factor)
    ticks = np.unique(np.linspace(0, len(series.points) - 1, MOST_TICKS).round().astype(int))
    axes.set_xticks(ticks, [series.points[tick].label for tick in ticks], rotation=45, ha="right", fontsize=7)
    axes.set_title(f"{name} ({unit.strip()})" if unit else name)
    axes.set(xlim=(-1, len(series.points)), ylim=(low - (high - low) * 0.08, high + (high - low) * 0.2))
