"""A file's reader as the stream of samples that ranks and reference share out."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from suite.case import Case
from suite.errors import UsageError
from suite.problems import seeding
from suite.problems.problem import Batch


class Samples:
    def __init__(self, case: Case, reader: Callable[[], Iterable[Any]], steps: int) -> None:
        """The batches of `steps` are read at once: a list that grew at each step would look like a leak."""
        self._seed, self._batches, self._samples = case.seed, _epochs(reader), list[Any]()
        self._read_to(1)
        self.batch_size = len(self._samples)
        self._read_to(steps * self.batch_size)

    def _read_to(self, count: int) -> None:
        while len(self._samples) < count:
            seeding.seed_all(self._seed, 5, len(self._samples))  # a reader may draw from the global generators
            self._samples += next(self._batches)

    def batch(self, ids: Sequence[int]) -> Batch:
        self._read_to(max(ids) + 1)
        return Batch(tuple(ids), [self._samples[position] for position in ids], None, len(ids))


def _epochs(reader: Callable[[], Iterable[Any]]) -> Iterator[list[Any]]:
    while True:
        empty = True
        for batch in filter(None, map(list, reader())):
            empty = False
            yield batch
        if empty:
            raise UsageError("The reader that get_model returns gives no samples.")
