"""A check's errors by layer, in the model's order, and by step."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from suite.checks.charted import Measured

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
    size = math.ceil(len(items) / most)
    return [items[start : start + size] for start in range(0, len(items), size)]
