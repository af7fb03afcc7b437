"""Tensors that a rank reads in the middle of a step, and that will have changed by its end.

A small one is copied. A large one is hashed where it lies, and leaves for the reference at once if that lacks it.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable

from suite.trace import count_sketch, spill
from suite.trace.arrays import Array, equal, is_finite
from suite.trace.digests import quick
from suite.trace.kinds import Key
from suite.trace.placements import Placements
from suite.trace.steps import Examined, Local

UNTRIMMED = 32 * 2**20
"""Bytes of tensors that are sketched before the heap is trimmed."""


class Examiner:
    """Bits that were found finite in this step or the last are not looked at again."""

    def __init__(self) -> None:
        self._finite: dict[str, bool] = {}
        self._earlier: dict[str, bool] = {}
        self._sketched = 0

    def __call__(self, array: Array | Examined) -> Examined:
        if isinstance(array, Examined):
            return array
        if (digest := quick(array)) not in self._finite:
            self._finite[digest] = self._earlier.get(digest) or is_finite(array)
        return Examined(digest, self._finite[digest])

    def sketched(self, array: Array) -> Array | Examined:
        """For a tensor that is only ever added to others and compared."""
        if not spill.is_large(array):
            return spill.copied(array)
        self._sketched += array.nbytes
        if self._sketched > UNTRIMMED:
            self._trim()
        return self(array)._replace(sketch=count_sketch.of(array))

    def _trim(self) -> None:
        """A sketch takes a corner of a freed gradient's memory, which glibc can then neither reuse nor give back."""
        self._sketched = 0
        if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
            trim(0)

    def next_step(self) -> None:
        self._earlier, self._finite = self._finite, {}
        if self._sketched:
            self._trim()


class Deposits(Local):
    """What is added may be borrowed."""

    def __init__(self, hand_over: Callable[[Key, Array], Examined | None]) -> None:
        super().__init__()
        self._hand_over = hand_over

    def add(self, key: Key, array: Array | Examined, placements: Placements = ()) -> None:
        if not isinstance(array, Examined):
            array = (self._hand_over(key, array) if spill.is_large(array) else None) or spill.copied(array)
        super().add(key, array, placements)


def content(kept: Array | Examined) -> Array:
    """Of what `Examiner.sketched` gave."""
    found = kept.sketch if isinstance(kept, Examined) else kept
    assert found is not None
    return found


def are_equal(one: Array | Examined, other: Array | Examined) -> bool:
    same_bits = isinstance(one, Examined) and isinstance(other, Examined) and one.finite and one.digest == other.digest
    return same_bits or equal(content(one), content(other))
