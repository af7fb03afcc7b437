"""Judging code that does not repeat its own numbers, by how far its launches lie from each other."""

from __future__ import annotations

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from suite.checks import limits
from suite.checks.drift import kinds
from suite.checks.drift.differences import MARGIN, Allowance, Difference, distance
from suite.schema.record import Scatter, Trace
from suite.schema.verdict import Finding

LAUNCHES = 5
"""Of each version. With fewer, a deviation is too often far below the true one."""
FARTHEST = "farthest "
Spread = dict[str, list[Scatter]]


def of(traces: Sequence[Trace]) -> Spread:
    """Of the numbers that every launch has."""
    launches, spread = [_numbers(trace) for trace in traces], defaultdict(list)
    for series, step in launches[0]:
        values = [launch.get((series, step), math.nan) for launch in launches]
        if all(map(math.isfinite, values)):
            deviation = statistics.stdev(values) if len(values) > 1 else 0.0
            spread[series].append(Scatter(step, statistics.fmean(values), deviation))
    return dict(spread) | _farthest(traces)


def _farthest(traces: Sequence[Trace]) -> Spread:
    """By kind, the farthest that any one tensor lay from its value in the first launch."""
    first = {(label, each.step): each for label, rows in traces[0].summaries.items() for each in rows}
    farthest: defaultdict[str, defaultdict[int, float]] = defaultdict(lambda: defaultdict(float))
    for label, rows in (item for trace in traces[1:] for item in trace.summaries.items()):
        by_step = farthest[FARTHEST + kinds.split(label)[0]]
        for each in rows:
            then = first.get((label, each.step), each)
            resized = abs(each.norm - then.norm) / (max(each.norm, then.norm) or 1.0)
            by_step[each.step] = max(by_step[each.step], resized, distance(each, then))
    return {series: [Scatter(step, 0.0, far) for step, far in by_step.items()] for series, by_step in farthest.items()}


def outliers(differences: Iterable[Difference], yardstick: Spread) -> list[Difference]:
    """Single tensors that moved by far more than any does between launches, as where those differ only by rounding."""
    farthest = {(series, each.step): each.deviation for series, rows in yardstick.items() for each in rows}
    widened = (
        replace(each, limit=each.limit + MARGIN * farthest[FARTHEST + each.kind, each.step])
        for each in differences
        if each.limit and (FARTHEST + each.kind, each.step) in farthest
    )
    return [each for each in widened if each.excess > 1]


def _numbers(trace: Trace) -> dict[tuple[str, int], float]:
    """Tensors of one kind are pooled, as the mean logarithm of their norms: that scatters least."""
    numbers = {(f"loss {rank}", n): loss for rank, losses in trace.losses.items() for n, loss in enumerate(losses)}
    numbers |= {(f"metric {each.name}", each.step): each.value for each in trace.printed}
    logarithms = defaultdict(list)
    for label, summaries in trace.summaries.items():
        kind = kinds.split(label)[0]
        for each in summaries:
            if kind in (kinds.RATE, "metric"):
                numbers[label, each.step] = kinds.value(kind, each)
            elif each.norm > 0:
                logarithms[kind, each.step].append(math.log(each.norm))
    return numbers | {key: statistics.fmean(values) for key, values in logarithms.items()}


def compare(new: Spread, old: Spread, yardstick: Spread, allowance: Allowance) -> Iterator[Finding]:
    """Mean beside mean, in the order of a step, with limits from the deviations in `yardstick`."""
    for series in sorted(yardstick, key=lambda series: kinds.position(kinds.split(series)[0])):
        ours, theirs = ({each.step: each.mean for each in side.get(series, [])} for side in (new, old))
        # A few launches can agree by chance at one step, and hardly at most.
        least = statistics.median([each.deviation for each in yardstick[series]] or [0.0]) / 2
        for step, _, deviation in yardstick[series]:
            if step in ours and step in theirs and not series.startswith(FARTHEST):
                yield _finding(series, step, ours[step], theirs[step], MARGIN * max(deviation, least), allowance)


def _finding(series: str, step: int, now: float, then: float, width: float, allowance: Allowance) -> Finding:
    kind, name = kinds.split(series)
    floor, rank = allowance.floor(kind, step), int(name) if kind == "loss" and name.isdecimal() else None
    if name or kind == kinds.RATE:
        subject = f"the loss on rank {name}" if kind == "loss" else kinds.subject(kind, name)
        message, measure = f"{subject} is {now:.6g} on average, and was {then:.6g}", "change in the mean over launches"
        floor *= max(abs(then), limits.SMALL_LOSS if kind == "loss" else 1e-30)
    else:
        message = f"the typical {kind} tensor is {math.exp(min(now - then, 700)):.3g} times what it was"
        measure = "change in the mean logarithm of the norms"
    return Finding(
        "drift", "fail", message, step, rank, None, abs(now - then), floor + width, brief="changed", measure=measure
    )
