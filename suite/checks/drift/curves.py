"""Late in a run, rounding has parted any two runs. So their curves are compared, and not their steps.

The yardstick is the baseline's perturbed runs: whole runs of its own code that only round differently.
"""

from __future__ import annotations

import math
import statistics
import struct
import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from suite.checks import limits
from suite.checks.drift import kinds
from suite.schema.digits import significant
from suite.schema.record import AFTERWARDS, Scatter, Summary, Trace, TrainingCurve
from suite.schema.verdict import Finding

LOSS = "loss"
MOST_BLOCKS, MOST_SERIES, WINDOWS = 256, 64, 8
PERTURBED_RUNS = 4
MARGIN = 6
"""How many of the perturbed runs' deviations a window's mean may lie from theirs."""
FLOOR, COARSE_FLOOR = 0.01, 0.05
"""On top of that. The second is for a result on which they all agree, such as an accuracy on a few samples."""
Spreads = dict[str, list[Scatter]]


class Folding:
    """Sums of each series over blocks of steps. When there are too many, neighbours merge."""

    def __init__(self) -> None:
        self.steps, self._width = 0, 1
        self._sums: dict[str, dict[int, tuple[float, int]]] = {}
        self._hash, self._digests = 0, list[str]()

    def add(self, losses: Sequence[float], observed: Mapping[str, Sequence[float]]) -> None:
        """A step: its loss on each rank that has one, and a sketch of each thing beside."""
        if self.steps == MOST_BLOCKS * self._width:
            self._merge()
        self.steps += 1
        self._hash = zlib.crc32(struct.pack(f"<{len(losses)}d", *losses), self._hash)
        if self.steps % self._width == 0:
            self._digests.append(f"{self._hash:08x}")
        if losses:
            self._count(LOSS, sum(losses) / len(losses))
        self.observe(observed)

    def observe(self, observed: Mapping[str, Sequence[float]], suffix: str = "") -> None:
        for label, (norm, first, *_) in observed.items():
            kind = kinds.split(label)[0]
            # The others are only taken at some of the verified steps.
            if kind in kinds.UNDIGESTED and kind != "extra" and not label.endswith(".update"):
                self._count(label.strip() + suffix, kinds.value(kind, Summary(0, norm, first, 0.0, 0.0)))

    def _count(self, label: str, value: float) -> None:
        if math.isfinite(value) and (label in self._sums or len(self._sums) < MOST_SERIES):
            sums, block = self._sums.setdefault(label, {}), (self.steps - 1) // self._width
            total, count = sums.get(block, (0.0, 0))
            sums[block] = total + value, count + 1

    def _merge(self) -> None:
        self._width, self._digests = 2 * self._width, self._digests[1::2]
        self._sums = {label: _pooled(sums, 2) for label, sums in self._sums.items()}

    def curve(self) -> TrainingCurve:
        blocks, series = max(1, math.ceil(self.steps / self._width)), {}
        for label, sums in self._sums.items():
            windows = _pooled(sums, size := max(1.0, blocks / WINDOWS)).items()
            series[label] = [Scatter(math.ceil(n * size) * self._width, _mean(*each), 0.0) for n, each in windows]
        losses = {block * self._width: _mean(*each) for block, each in self._sums.get(LOSS, {}).items()}
        digests = self._digests + [f"{self._hash:08x}"] * bool(self.steps % self._width)
        return TrainingCurve(self.steps, self._width, list(losses.values()), digests, series)


def _pooled(sums: dict[int, tuple[float, int]], size: float) -> dict[int, tuple[float, int]]:
    pooled: dict[int, tuple[float, int]] = {}
    for block, (total, count) in sums.items():
        before = pooled.get(int(block / size), (0.0, 0))
        pooled[int(block / size)] = before[0] + total, before[1] + count
    return pooled


def _mean(total: float, count: int) -> float:
    return significant(total / count, 8)


def of(trace: Trace) -> TrainingCurve:
    """A run that was not kept as a long one has all of its losses."""
    if trace.curve:
        return trace.curve
    folding = Folding()
    for losses in zip(*trace.losses.values(), strict=False):
        folding.add(losses, {})
    return folding.curve()


def first_difference(new: TrainingCurve, old: TrainingCurve) -> int | None:
    """The start of the first block in which a loss has other bits."""
    blocks = (number for number, (now, then) in enumerate(zip(new.digests, old.digests, strict=False)) if now != then)
    return next((block * old.width for block in blocks), None)


def spread(runs: Sequence[TrainingCurve]) -> Spreads:
    """Of the windows that every run has."""
    means: defaultdict[tuple[str, int], list[float]] = defaultdict(list)
    for label, rows in (item for run in runs for item in run.series.items()):
        for each in rows:
            means[label, each.step].append(each.mean)
    found = defaultdict(list)
    for (label, step), values in means.items():
        if len(values) == len(runs):
            found[label].append(
                Scatter(step, _mean(sum(values), len(values)), significant(statistics.stdev(values), 3))
            )
    return dict(found)


def compare(new: TrainingCurve, old: TrainingCurve, yardstick: Spreads | None, precision: str) -> Iterator[Finding]:
    """Each window of each series, within its limit or not. With no yardstick, training gave the same bits."""
    for label, rows in sorted(old.series.items(), key=lambda item: kinds.position(kinds.split(item[0])[0])):
        ours, scattered = {each.step: each.mean for each in new.series.get(label, [])}, (yardstick or {}).get(label, [])
        theirs = {each.step: each.mean for each in rows}
        if yardstick is None:
            allowed = {step: limits.FLOOR[precision] * abs(mean) + 1e-30 for step, mean in theirs.items()}
        else:
            allowed = _limits(label, scattered)
            theirs |= {each.step: each.mean for each in scattered if yardstick is old.spread}
        for step in allowed.keys() & theirs.keys():
            if step in ours:
                yield _finding(label, _window(old, step), ours[step], theirs[step], allowed[step])
            elif len(new.series) < MOST_SERIES:
                yield Finding("drift", "fail", f"{_subject(label)} is gone{_during(label, _window(old, step))}", step)


def _limits(label: str, rows: list[Scatter]) -> dict[int, float]:
    """A few runs can agree by chance in one window, and hardly in its neighbours too."""
    small = limits.SMALL_LOSS * (1 if label == LOSS else max((abs(each.mean) for each in rows), default=0) or 1)
    scales = [max(abs(each.mean), small) for each in rows]
    relative, found = [each.deviation / scale for each, scale in zip(rows, scales, strict=True)], {}
    for number, (each, scale) in enumerate(zip(rows, scales, strict=True)):
        near = relative[max(0, number - 2) : number + 3]
        deviation = max(relative[number], math.hypot(*near) / math.sqrt(len(near)))
        coarse = not deviation and kinds.split(label)[0] == "metric"
        found[each.step] = scale * ((COARSE_FLOOR if coarse else FLOOR) + MARGIN * deviation)
    return found


def _window(curve: TrainingCurve, first: int) -> tuple[int, int]:
    later = (each.step for rows in curve.series.values() for each in rows if each.step > first)
    return first, min(later, default=curve.steps) - 1


def _subject(label: str) -> str:
    kind, name = kinds.split(label.removesuffix(AFTERWARDS))
    return kinds.subject(kind, name)


def _during(label: str, window: tuple[int, int]) -> str:
    return AFTERWARDS if label.endswith(AFTERWARDS) else " over steps {} to {}".format(*window)


def _finding(label: str, window: tuple[int, int], now: float, then: float, limit: float) -> Finding:
    message = f"{_subject(label)} is {now:.6g}{_during(label, window)}, and was {then:.6g}"
    step, name = window[label.endswith(AFTERWARDS)], kinds.split(label)[1] or None
    found = Finding("drift", "pass", message, step, None, name, abs(now - then), limit, brief="changed")
    return replace(found, status="fail" if abs(now - then) > limit else "pass", measure="change in the mean")
