"""What one step of the run tells the copies that repeat it."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from suite.reference.script.matching import Matching
from suite.reference.script.protocol import Anchor, Holding, Shapes
from suite.trace.arrays import Array, Named, distance, equal, norm
from suite.trace.digests import quick
from suite.trace.kinds import Key, Kind

if TYPE_CHECKING:
    from suite.reference.script.repetition import RankSteps

NEGLIGIBLE = 16
"""Epsilons of a gradient's dtype. In float32 that is a fifth of the least limit, and a sketch errs by 1% of it."""


class RunAnswers:
    def __init__(self, step: RankSteps, matching: Matching, starts: list[Named], updaters: range, alone: bool) -> None:
        """`starts` has each copy's tensors by the run's names. `updaters` are the copies that may repeat the update."""
        self._step, self._matching, self._starts, self._updaters, self._alone = step, matching, starts, updaters, alone
        self._settling, self.gave_gradients = threading.Lock(), False

    def anchor(self, number: int, shapes: Shapes) -> Anchor:
        step, matching, start = self._step, self._matching, self._starts[number]
        with self._settling:
            matching.settle(shapes, start, step.trained)
            small = {name: start[name] for own, name in matching.names.items() if own not in shapes.large}
            shared = {name for rank in step.now.ranks for name in rank.script.synchronised}
            synchronised = frozenset(own for own, name in matching.names.items() if name in shared)
            anchor = Anchor(matching.to_copy(small), synchronised=synchronised, alone=self._alone, reports=number == 0)
            if number not in self._updaters:
                return anchor
            with_gradients = frozenset(own for own, name in matching.names.items() if name in step.gradients)
            anchor = replace(anchor, with_gradients=with_gradients, rates=step.rates)
            if step.is_written_down and shapes.optimizers == 1:  # of several, a later step may need any one's state
                return anchor
            self.gave_gradients = True
            moved = {name: old for name, old in step.old.items() if not equal(old, self._starts[0][name])}
            given = moved, step.gradients, step.now.named(Kind.CLIPPED_GRADIENT)
            old, gradients, clipped = map(matching.to_copy, given)
            return replace(anchor, old=old, gradients=gradients, clipped=clipped)

    def lacking(self, number: int, holding: Holding) -> Iterator[tuple[str, Array]]:
        known = {id(array): digest for digest, array in self._step.now.arrays.items()}
        for own, digest in holding.digests.items():
            array = self._for_copy(own, self._starts[number])
            if array is not None and digest != (known.get(id(array)) or quick(array)):
                yield own, array

    def nearly(self, name: str, sketch: Array) -> tuple[Array, float] | None:
        if (gradient := self._for_copy(name, self._step.gradients)) is None:
            return None
        now, apart = self._step.now, distance(gradient, sketch)
        # Each rank's slice is judged by its own norm, and all of the difference may lie in the smallest.
        held = now.holders(Key(Kind.GRADIENT, self._matching.names[name]))
        least = min(norm(now.arrays[each.digest]) for _, each in held)
        return (gradient, apart) if apart <= NEGLIGIBLE * float(np.finfo(gradient.dtype).eps) * least < np.inf else None

    def _for_copy(self, own: str, arrays: Named) -> Array | None:
        name = self._matching.names.get(own)
        return self._matching.arranged(name, arrays[name]) if name in arrays else None
