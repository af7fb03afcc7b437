"""Which of the reference's comparisons a record keeps, so that it does not grow with tensors times steps."""

from __future__ import annotations

from collections.abc import Iterator

from suite.checks import limits
from suite.checks.common import grouped
from suite.schema.record import Comparison

CHARTED_STEPS, MOST_CHARTED = 32, 240
"""In the first steps, each check keeps its worst comparison from each of this many stretches of the model."""


class Retention:
    """All of step 0, and of the step at which a check first fails. Of others, what could decide a check or be drawn."""

    def __init__(self, tolerance: limits.Tolerance) -> None:
        self._limit, self._excess = tolerance.limit, tolerance.excess
        self._failed: set[str] = set()
        self._noisy: set[str | None] = set()
        self.kept: list[Comparison] = []

    def add(self, step: int | None, comparisons: list[Comparison]) -> None:
        real = grouped((each for each in comparisons if not limits.is_noise(each)), lambda each: each.check)
        failing = {check for check, group in real.items() if max(map(self._excess, group)) > 1}
        noisy = {each.tensor: each for each in comparisons if each.noise is not None}
        if not step or failing - self._failed:
            self.kept += comparisons
        else:
            # `drift` asks which tensors are noise.
            chosen = [each for tensor, each in noisy.items() if tensor not in self._noisy]
            for group in real.values():
                chosen += [*self._deciding(group), *(self._charted(group) if step < CHARTED_STEPS else ())]
            wanted = set(map(id, chosen))
            self.kept += [each for each in comparisons if id(each) in wanted]
        self._failed |= failing
        self._noisy |= noisy.keys()

    def _deciding(self, group: list[Comparison]) -> Iterator[Comparison]:
        """Those that a check's findings are made from."""
        yield from (max(group, key=measure) for measure in (limits.error, self._limit, self._excess))
        wrong = sorted((each for each in group if self._excess(each) > 1), key=limits.error, reverse=True)
        yield from {each.kind: each for each in reversed(wrong)}.values()

    def _charted(self, group: list[Comparison]) -> Iterator[Comparison]:
        places = {tensor: place for place, tensor in enumerate(dict.fromkeys(each.tensor for each in group))}
        stretches = grouped(group, lambda each: places[each.tensor] * MOST_CHARTED // len(places))
        return (max(stretch, key=self._excess) for stretch in stretches.values())
