"""What eager and static files share. A file's reader is the stream of samples that ranks and reference share out."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from suite.errors import UsageError
from suite.programs.paddle_tests import loops
from suite.schema.case import Case
from suite.schema.record import Setup
from suite.workloads import seeding
from suite.workloads.base import Batch, BoundWorkload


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


class RunnerFile(BoundWorkload):
    def __init__(self, case: Case, runner: Any, made_up: set[str]) -> None:
        super().__init__(case)
        self.runner, self._made_up = runner, made_up
        self._samples: dict[bool, Samples] = {}

    @abstractmethod
    def reader(self, test: bool) -> Any:
        """From the first call of `get_model`, which is seeded alike in every process."""

    @property
    def runs(self) -> int:
        """How many of the reader's batches make one step."""
        return 1

    def _stream(self, test: bool = False) -> Samples:
        if test not in self._samples:
            self._samples[test] = Samples(self.case, self.reader(test), self.runs * (1 if test else self.case.steps))
        return self._samples[test]

    def ids(self, step: int) -> range:
        size = self._stream().batch_size * self.runs
        return range(step * size, (step + 1) * size)

    def batch(self, ids: Sequence[int], test: bool = False) -> Batch:
        return self._stream(test).batch(ids)

    def qualify(self, setup: Setup) -> Setup:
        size, shares = self._stream().batch_size, self.case.mesh.shards * self.case.passes
        if size < shares:
            raise UsageError(f"The file's reader gives batches of {size}, too few to share out {shares} ways.")
        notes = [f"{name} gave synthetic samples." for name in sorted(self._made_up)]
        setup = replace(setup, traits=replace(setup.traits, batch_size=len(self.ids(0))))
        return replace(setup, notes=(*setup.notes, *notes), warnings=loops.left_out(type(self.runner)))
