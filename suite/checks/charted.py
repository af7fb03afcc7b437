"""Every error that a check measured, beside its limit, for charts. A check's findings keep only the worst."""

from __future__ import annotations

import math
from typing import NamedTuple

from suite.checks import drift, limits
from suite.schema.baseline import Baseline
from suite.schema.record import Record
from suite.schema.verdict import Finding


class Measured(NamedTuple):
    step: int
    kind: str
    tensor: str | None
    error: float
    limit: float

    @property
    def excess(self) -> float:
        """The error as a multiple of its limit."""
        if math.isnan(self.error) or not self.limit > 0:
            return math.inf if self.error else 0.0
        return self.error / self.limit if self.error < math.inf else math.inf


def measured(check: str, record: Record, baseline: Baseline | None) -> list[Measured]:
    """In the model's order within a step. Empty for a check that measures no error."""
    if check == "drift":
        return _drift(record, baseline) if baseline else []
    tolerance = limits.Tolerance.of(record)
    return [
        Measured(each.step, each.kind, each.tensor, limits.error(each), tolerance.limit(each))
        for each in record.comparisons
        if each.check == check and each.step is not None and not limits.is_noise(each)
    ]


def worst_by_step(errors: list[Measured]) -> dict[int, Measured]:
    """At each step, the one that is nearest to its limit, or farthest past it."""
    return {each.step: each for each in sorted(errors, key=lambda each: (each.step, each.excess))}


def _drift(record: Record, baseline: Baseline) -> list[Measured]:
    return [
        Measured(each.step, _kind(each), each.tensor, each.observed, each.limit)
        for each in drift.measured(record, baseline)
        if each.step is not None and each.observed is not None and each.limit is not None
    ]


def _kind(finding: Finding) -> str:
    """Of the numbers that `drift` compares, only a rank's loss and the learning rate have no name."""
    return "tensor" if finding.tensor else "learning rate" if finding.rank is None else "loss"
