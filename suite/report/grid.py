"""A table of a check's errors by layer, in the model's order, and by step."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from suite.checks import charted
from suite.checks.charted import Measured
from suite.schema.record import Record
from suite.schema.verdict import Finding

BY_LAYER = {
    "gradients": "Error of the gradients",
    "reduction": "Error of the exchanged gradients",
    "update": "Error of the update",
    "buffers": "Error of the buffers",
    "drift": "Change from the baseline",
}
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
        """One past the last of `LEVELS` for an error that is no number."""
        bounds = enumerate(LEVELS if math.isfinite(self.worst.error) else ())
        return next((level for level, bound in bounds if self.worst.excess <= bound), len(LEVELS))


@dataclass(frozen=True)
class Grid:
    title: str
    steps: list[int]
    """The first of each column."""
    rows: list[tuple[str, list[Cell | None]]]
    """None where nothing was measured."""
    first_red: Measured | None
    merged: bool
    """Whether neighbouring layers or steps share a cell, which then shows their worst."""

    @classmethod
    def of(cls, title: str, errors: list[Measured], taken: int, named: tuple[int | None, str | None] | None) -> Grid:
        """`named` is the step and tensor that the check's headline names."""
        layers = _stretches(list(dict.fromkeys(map(_layer, errors))), MOST_ROWS)
        at = {each.step for each in errors}
        steps = _stretches(range(min(0, *at), max(min(taken, MOST_COLUMNS) - 1, *at) + 1), MOST_COLUMNS)
        row_of = {layer: number for number, group in enumerate(layers) for layer in group}
        column_of = {step: number for number, group in enumerate(steps) for step in group}
        worst: dict[tuple[int, int], Measured] = {}
        for each in sorted(errors, key=lambda each: (each.excess, not math.isfinite(each.error))):
            worst[row_of[_layer(each)], column_of[each.step]] = each
        red = [each for each in errors if each.excess > 1 and not math.isnan(each.limit)]
        first = min(red, key=lambda each: (each.step, (each.step, each.tensor) != named), default=None)
        marked = first and (row_of[_layer(first)], column_of[first.step])
        cells = {place: Cell(each, place == marked) for place, each in worst.items()}
        rows = [
            (" to ".join(dict.fromkeys([group[0], group[-1]])), [cells.get((row, n)) for n in range(len(steps))])
            for row, group in enumerate(layers)
        ]
        return cls(title, [group[0] for group in steps], rows, first, len(layers[0]) * len(steps[0]) > 1)


def of(failures: list[Finding], record: Record, drift: list[Measured]) -> Grid | None:
    """Of the first failing check that measures layers, else of the gradients."""
    wrong_first = sorted(failures, key=lambda finding: finding.check == "drift")
    for check in dict.fromkeys([*(each.check for each in wrong_first), "gradients", "reduction"]):
        if check in BY_LAYER and (found := drift if check == "drift" else charted.measured(check, record, None)):
            named = next(((each.step, each.tensor) for each in failures if each.check == check), None)
            found = [*found, *_not_finite(record, found)]
            return Grid.of(f"{BY_LAYER[check]}, by layer and step", found, len(record.by_step()), named)
    return None


def _not_finite(record: Record, errors: list[Measured]) -> list[Measured]:
    """Where the reference has NaN too, no error shows it. These have no limit, since `finite` judges them."""
    layers, only_gradients = set(map(_layer, errors)), all("gradient" in each.kind for each in errors)
    held = {(step.step, *tensor) for rank in record.ranks for step in rank.steps for tensor in step.non_finite}
    found = (Measured(*each, math.nan, math.nan) for each in sorted(held))
    return [each for each in found if _layer(each) in layers and (each.kind == "gradient" or not only_gradients)]


def _layer(error: Measured) -> str:
    """A static program's names, such as `fc_0.w_0`, are made in the same way."""
    return (error.tensor.rpartition(".")[0] or error.tensor) if error.tensor else f"({error.kind})"


def _stretches(items: Sequence[T], most: int) -> list[Sequence[T]]:
    size = math.ceil(len(items) / most) or 1
    return [items[start : start + size] for start in range(0, len(items), size)]
