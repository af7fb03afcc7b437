"""Judging code that does not repeat its own numbers, by how far its launches lie from each other."""

from __future__ import annotations

import math
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence

from suite import limits
from suite.checks.drift import kinds
from suite.checks.drift.allowance import MARGIN, Allowance
from suite.record import Scatter, Trace
from suite.verdict import Finding

LAUNCHES = 5
"""Of each version. With fewer, a deviation is too often far below the true one."""
Spread = dict[str, list[Scatter]]


def of(traces: Sequence[Trace]) -> Spread:
    """Of the numbers that every launch has."""
    launches, spread = [_numbers(trace) for trace in traces], defaultdict(list)
    for series, step in launches[0]:
        values = [launch.get((series, step), math.nan) for launch in launches]
        if all(map(math.isfinite, values)):
            deviation = statistics.stdev(values) if len(values) > 1 else 0.0
            spread[series].append(Scatter(step, statistics.fmean(values), deviation))
    return dict(spread)


def _numbers(trace: Trace) -> dict[tuple[str, int], float]:
    """Tensors of one kind are pooled, as the mean logarithm of their norms: that scatters least."""
    numbers = {(f"loss {rank}", n): loss for rank, losses in trace.losses.items() for n, loss in enumerate(losses)}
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
            if step in ours and step in theirs:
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
