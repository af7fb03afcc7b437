"""What eager and static files share."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from suite.case import Case
from suite.errors import UsageError
from suite.problems.problem import Batch, Problem
from suite.programs.runner import loops
from suite.programs.runner.samples import Samples
from suite.record import Setup


class RunnerFile(Problem):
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
