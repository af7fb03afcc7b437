"""The geometry of the page's charts: curves by step, and a grid of errors by layer and step.

Positions are percentages of the frame, so the page stretches a chart's lines to any width and leaves its text alone.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from suite.checks.charted import Measured

MOST_TICKS, MOST_POINTS, MOST_DOTS = 5, 400, 30
LARGEST = 1e100
"""Values beyond it are left out, like NaN: their span could overflow."""


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    ticks: dict[float, str]
    log: bool = False

    @classmethod
    def linear(cls, values: Iterable[float], least_step: float = 0.0) -> Axis:
        drawn = [value for value in values if abs(value) < LARGEST] or [0.0]
        low, high = min(drawn), max(drawn)
        span = max(high - low, abs(high) * 1e-4, 1e-12) if high > low else abs(high) / 10 or 1
        decade = 10.0 ** math.floor(math.log10(span / MOST_TICKS))
        step = max(least_step, next(n * decade for n in (1, 2, 5, 10, 20) if n * decade * MOST_TICKS >= span))
        first = math.floor(low / step)
        ticks = [n * step for n in range(first, max(first + 1, math.ceil(high / step)) + 1)]
        return cls(ticks[0], ticks[-1], {tick: f"{tick:.6g}" for tick in ticks})

    @classmethod
    def logarithmic(cls, values: Iterable[float]) -> Axis:
        """Its lowest tick stands for zero."""
        exponents = [math.log10(value) for value in values if 0 < value < LARGEST] or [0.0]
        low, high = math.floor(min(exponents)), math.ceil(max(exponents))
        step = max(1, math.ceil((high - low) / (MOST_TICKS - 1)))
        ticks = range(low - step, high + step, step)
        labels = {float(tick): f"1e{tick}" if tick else "1" for tick in ticks}
        return cls(ticks[0], ticks[-1], labels | {ticks[0]: "0"}, log=True)

    def at(self, value: float) -> float:
        if self.log:
            value = math.log10(value) if value > 0 else self.low
        return self._share(value)

    def marks(self) -> list[tuple[float, str]]:
        return [(self._share(tick), label) for tick, label in self.ticks.items()]

    def _share(self, value: float) -> float:
        return round(100 * min(max((value - self.low) / (self.high - self.low), 0), 1), 1)


@dataclass(frozen=True)
class Curve:
    label: str
    style: str
    """Classes of the page's style sheet."""
    values: Mapping[int, float]
    """By step."""


@dataclass(frozen=True)
class Chart:
    title: str
    curves: list[Curve]
    x: Axis
    y: Axis
    red_step: int | None

    @classmethod
    def of(cls, title: str, curves: list[Curve], steps: int, red_step: int | None, log: bool = False) -> Chart:
        values = [value for curve in curves for value in curve.values.values()]
        last = max([1, steps - 1, *(step for curve in curves for step in curve.values)])
        ticks = {tick: label for tick, label in Axis.linear([0, last], least_step=1).ticks.items() if tick <= last}
        return cls(title, curves, Axis(0, last, ticks), (Axis.logarithmic if log else Axis.linear)(values), red_step)

    def points(self, curve: Curve) -> list[tuple[float, float]]:
        """From the top left. A long curve keeps the extremes of each stretch, so that no spike is lost."""
        drawn = [(self.x.at(x), round(100 - self.y.at(y), 1)) for x, y in curve.values.items() if abs(y) < LARGEST]
        stretches = _stretches(drawn, MOST_POINTS // 2)
        return [point for each in stretches for point in sorted({end(each, key=lambda p: p[1]) for end in (min, max)})]

    def path(self, curve: Curve) -> str:
        return " ".join(f"{x},{y}" for x, y in self.points(curve))

    def dots(self, curve: Curve) -> str:
        """Lines of no length, whose round ends keep their shape when the chart is stretched."""
        return "".join(f"M{x},{y}h0" for x, y in self.points(curve)) if len(curve.values) <= MOST_DOTS else ""


MOST_ROWS, MOST_COLUMNS = 60, 25
LEVELS = {
    0: "exact",
    0.01: "under 1% of the limit",
    1: "under the limit",
    100: "over the limit",
    math.inf: "over 100 times it",
}
"""By the largest multiple of the limit that each takes in."""
T = TypeVar("T")


@dataclass(frozen=True)
class Cell:
    worst: Measured
    first_red: bool

    @property
    def level(self) -> int:
        return next(level for level, bound in enumerate(LEVELS) if self.worst.excess <= bound)


@dataclass(frozen=True)
class Grid:
    """A check's errors by layer, in the model's order, and by step."""

    title: str
    steps: list[int]
    """The first of each column."""
    rows: list[tuple[str, list[Cell | None]]]
    first_red: Measured | None
    merged: bool
    """Whether neighbouring layers or steps share a cell, which then shows their worst."""

    @classmethod
    def of(cls, title: str, errors: list[Measured], named: tuple[int | None, str | None] | None) -> Grid:
        """`named` is the step and tensor that the check's headline names."""
        layers = _stretches(list(dict.fromkeys(map(_layer, errors))), MOST_ROWS)
        steps = _stretches(sorted({each.step for each in errors}), MOST_COLUMNS)
        row_of = {layer: number for number, group in enumerate(layers) for layer in group}
        column_of = {step: number for number, group in enumerate(steps) for step in group}
        worst: dict[tuple[int, int], Measured] = {}
        for each in sorted(errors, key=lambda each: each.excess):
            worst[row_of[_layer(each)], column_of[each.step]] = each
        red = [each for each in errors if each.excess > 1]
        first = min(red, key=lambda each: (each.step, (each.step, each.tensor) != named), default=None)
        marked = first and (row_of[_layer(first)], column_of[first.step])
        cells = {place: Cell(each, place == marked) for place, each in worst.items()}
        rows = [
            (" to ".join(dict.fromkeys([group[0], group[-1]])), [cells.get((row, n)) for n in range(len(steps))])
            for row, group in enumerate(layers)
        ]
        return cls(title, [group[0] for group in steps], rows, first, len(layers[0]) * len(steps[0]) > 1)


def _layer(error: Measured) -> str:
    """A static program's names, such as `fc_0.w_0`, are made in the same way."""
    return (error.tensor.rpartition(".")[0] or error.tensor) if error.tensor else f"({error.kind})"


def _stretches(items: Sequence[T], most: int) -> list[Sequence[T]]:
    size = math.ceil(len(items) / most) or 1
    return [items[start : start + size] for start in range(0, len(items), size)]
