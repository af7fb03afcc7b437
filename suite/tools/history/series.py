"""From stored runs to series over commits: one for each case and kind of hardware."""

from __future__ import annotations

import itertools
import math
import re
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field

from suite.checks.common import grouped
from suite.tools.history import change_points
from suite.tools.history.change_points import Change

PAIRED, TIMED, VERIFIED, MEMORY, LOSS = "step_time_ratio", "timed_step_time", "median_step_time", "peak_memory", "loss"
LEAST = {PAIRED: 0.05, TIMED: 0.05, VERIFIED: 0.05, MEMORY: 0.05, LOSS: 0.001}
"""The smallest change that is reported, by metric."""
TELLING = re.compile(r"(model|strategy|optimizer)\.|data(?!\.name)|device|precision|steps|seed|batch_size|accumulate")
"""Settings by which two cases of one title are told apart."""


@dataclass(frozen=True)
class PastRun:
    """What history needs of a case's run."""

    run_id: str
    started: int
    key: str
    hardware: str
    paddle: str
    commit: str | None
    params: dict[str, str]
    metrics: dict[str, float]
    against: str | None = None
    """The commit with which it took turns under the same Paddle build, if it did."""
    dirty: bool = False
    flaw: str = ""
    """Why it says nothing about its commit."""

    @property
    def title(self) -> str:
        return f"{self.params['model']} {self.params['strategy']} x{self.params['world_size']}"

    @property
    def place(self) -> str:
        """Outside a repository, each run stands alone."""
        return self.commit or self.run_id


@dataclass(frozen=True)
class Point:
    """The runs of one commit under one Paddle build."""

    runs: list[PastRun]

    @property
    def label(self) -> str:
        return self.runs[0].place[:8] if self.runs[0].commit else f"run {self.runs[0].run_id[:8]}"

    @property
    def paddle(self) -> str:
        return self.runs[0].paddle


@dataclass(frozen=True)
class Track:
    """One metric, at those of a series' points that have it."""

    metric: str
    at: list[int]
    values: list[float]
    changes: list[Change] = field(default_factory=list)


@dataclass(frozen=True)
class Series:
    title: str
    hardware: str
    points: list[Point]
    tracks: list[Track]


def over_commits(runs: Sequence[PastRun], ancestry: Sequence[str], last: int) -> list[Series]:
    """`ancestry` lists commits oldest first. Those that it lacks come before them, in the order of their first runs."""
    runs = sorted(runs, key=lambda run: run.started)
    known = set(ancestry)
    strangers = dict.fromkeys(run.place for run in runs if run.place not in known)
    order = {place: number for number, place in enumerate([*strangers, *ancestry])}
    cases = grouped(runs, lambda run: (run.key, run.hardware))
    namesakes = grouped((case[-1] for case in cases.values()), lambda run: run.title)
    found = []
    for case in cases.values():
        title = _title(case[-1], [run for run in namesakes[case[-1].title] if run.key != case[-1].key])
        by_place = grouped(case, lambda run: (run.place, run.paddle))
        points = sorted(map(Point, by_place.values()), key=lambda point: order[point.runs[0].place])
        for part in _by_build(points):
            found.append(Series(title, case[-1].hardware, part[-last:], _tracks(part[-last:], order)))
    return sorted(found, key=lambda each: (each.title, each.hardware))


def _title(run: PastRun, namesakes: list[PastRun]) -> str:
    settings = {key: value for key, value in run.params.items() if TELLING.match(key)}
    differing = [key for key in sorted(settings) if any(other.params.get(key) != settings[key] for other in namesakes)]
    return " ".join([run.title, *(f"{key}={settings[key]}" for key in differing[:4])])


def _by_build(points: list[Point]) -> list[list[Point]]:
    """An upgrade of Paddle is part of a history. Builds that are tested side by side each have their own."""
    turns = [paddle for paddle, _ in itertools.groupby(point.paddle for point in points)]
    if len(turns) == len(set(turns)):
        return [points]
    return [[point for point in points if point.paddle == paddle] for paddle in dict.fromkeys(turns)]


def _tracks(points: list[Point], order: dict[str, int]) -> list[Track]:
    timed, verified, memory, loss = (_levels(points, metric) for metric in (TIMED, VERIFIED, MEMORY, LOSS))
    # Verified steps are slower and noisier, so they never fill a gap among timed ones. They only stand beside them.
    times = [timed, verified] if len(verified.at) > len(timed.at) else [timed]
    return [track for track in [_paired(points, order), *times, memory, loss] if track.at]


def _levels(points: list[Point], metric: str) -> Track:
    medians = {}
    for number, point in enumerate(points):
        values = [run.metrics.get(metric, math.nan) for run in point.runs]
        if measured := list(filter(math.isfinite, values)):
            medians[number] = statistics.median(measured)
    values = list(medians.values())
    return Track(metric, list(medians), values, change_points.in_levels(values, LEAST[metric], exact=metric == LOSS))


def _paired(points: list[Point], order: dict[str, int]) -> Track:
    """Ratios multiply only if no two span the same commit, so none may reach behind the previous point."""
    ratios, previous = {}, 0
    for number, point in enumerate(points):
        here = order[point.runs[0].place]
        paired = (run for run in point.runs if run.metrics.get(PAIRED, 0) > 0)
        spans = grouped(paired, lambda run: order.get(run.against or "", -1))
        if starts := [start for start in spans if previous <= start < here]:
            ratios[number] = statistics.median(run.metrics[PAIRED] for run in spans[min(starts)])
        previous = here
    chain = list(itertools.accumulate(ratios.values(), lambda product, ratio: product * ratio))
    return Track(PAIRED, list(ratios), chain, change_points.in_ratios(list(ratios.values()), LEAST[PAIRED]))
