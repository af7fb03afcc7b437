"""What eager and static files share: a reader, whose samples ranks and reference share out, and their own loops."""

from __future__ import annotations

import argparse
import inspect
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import paddle.distributed as dist

from suite.errors import UsageError, suggestion
from suite.programs.paddle_tests import harness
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
        return replace(setup, notes=(*setup.notes, *notes), warnings=left_out(type(self.runner)))


SWITCHES = (
    *("find_unused_parameters", "accumulate_gradient", "diff_batch", "use_dgc", "use_reduce", "use_local_sgd"),
    *("use_fleet_api", "use_fleet_api_20", "use_pipeline", "sync_batch_norm", "save_model"),
)
"""The harness's command-line switches that loops read. All are off by default."""


def loops_of(entry: type) -> list[str]:
    """Its methods that upstream would call to train, each with the parsed command line."""
    return [
        name
        for name, _ in inspect.getmembers(entry, inspect.isfunction)
        if name.startswith("run_") and "trainer" in name
    ]


def check_loop(entry: type, loop: str) -> None:
    if loop not in (known := loops_of(entry)):
        raise UsageError(f"model.loop={loop} is no training loop of {entry.__name__}.{suggestion(loop, known)}")
    if issubclass(entry, harness.TestDistRunnerBase):
        raise UsageError("model.loop needs an eager file: a static loop cannot be watched.")


def left_out(entry: type) -> tuple[str, ...]:
    """Warnings about what the harness's loop does not call."""
    found = []
    if names := loops_of(entry):
        remedy = "" if issubclass(entry, harness.TestDistRunnerBase) else f" To run it, add model.loop={names[0]}."
        found.append(f"The file's own loop was not run: {', '.join(names)}. The harness's served.{remedy}")
    if getattr(entry, "_get_data", None) not in (None, harness.TestParallelDyGraphRunnerBase._get_data):
        found.append("The file's _get_data was not called: rank r of n took every n-th sample from r.")
    return tuple(found)


def run_loop(case: Case, loop: str, entry: type) -> None:
    rank, size = dist.get_rank(), dist.get_world_size()
    environment = dist.ParallelEnv()
    arguments = argparse.Namespace(
        **dict.fromkeys(SWITCHES, False),
        role="trainer",
        update_method="local" if size == 1 else "gloo" if case.device == "cpu" else "nccl2",
        trainer_id=rank,
        trainers=size,
        endpoints=",".join(environment.trainer_endpoints),
        current_endpoint=environment.current_endpoint,
        batch_size=case.batch_size,
        lr=harness.TestDistRunnerBase.lr,
        use_cuda=case.device == "gpu",
        use_reader_alloc=True,
    )
    getattr(entry(), loop)(arguments)
