"""Which of the reference's comparisons a record keeps, so that a long run's does not grow with its tensors."""

from __future__ import annotations

from collections import defaultdict

from suite.checks import limits
from suite.record import Comparison

WHOLE_STEPS = 32


class Retention:
    """All of the first steps, and of the step at which a check first fails. Of others, what could decide a check."""

    def __init__(self, tolerance: limits.Tolerance) -> None:
        self._limit, self._excess = tolerance.limit, tolerance.excess
        self._failed: set[str] = set()
        self.kept: list[Comparison] = []

    def add(self, step: int | None, comparisons: list[Comparison]) -> None:
        real = defaultdict(list)
        for comparison in comparisons:
            if not limits.is_noise(comparison):
                real[comparison.check].append(comparison)
        failing = {check for check, group in real.items() if max(map(self._excess, group)) > 1}
        if step is None or step < WHOLE_STEPS or failing - self._failed:
            self.kept += comparisons
        else:
            measures = limits.error, self._limit, self._excess
            self.kept += dict.fromkeys(max(group, key=measure) for group in real.values() for measure in measures)
        self._failed |= failing
