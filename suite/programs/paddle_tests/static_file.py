"""A `TestDistRunnerBase`: the file distributes its own program, and its single-device one is the reference."""

from __future__ import annotations

import traceback
from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle.distributed as dist

from suite import shims
from suite.capture import scopes
from suite.capture.reporter import Reporter
from suite.devices import kinds
from suite.errors import UnsupportedError, UsageError
from suite.programs.paddle_tests import outside
from suite.programs.paddle_tests.graph import RESULTS, FileProgram, Variant
from suite.programs.paddle_tests.runner_file import RunnerFile
from suite.programs.program import Strategy
from suite.programs.strategies.static import take_step
from suite.schema.case import Case
from suite.schema.record import Arithmetic, Setup, Traits
from suite.shims import old_ir
from suite.trace.arrays import Array, Named, Tensors
from suite.trace.kinds import Kind
from suite.trace.mesh import Position
from suite.trace.steps import Local, Sparse
from suite.workloads import optimizer
from suite.workloads.base import Batch, BoundWorkload


class PlainProgram:
    """The single-device program cut in two at its update, as a `PlainModel`."""

    def __init__(self, workload: BoundWorkload, program: FileProgram) -> None:
        program.initialise(workload.case.seed, 0)
        self._workload, self._program, self.optimizer = workload, program, program.optimizer
        self._backward, self._update = program.operators(0, program.update_from), program.operators(program.update_from)

    def load(self, arrays: Named) -> None:
        with self._program.entered():
            for name in arrays.keys() & self._program.named.keys():
                scopes.write(name, arrays[name], self._program.place)

    def read(self, kind: Kind) -> Named:
        return self._program.read(kind)

    def backward(self, batches: list[Batch], loss_scale: float) -> tuple[list[float], Named]:
        losses, total, merge = [], dict[str, Array](), self._program.merge
        for batch in batches:
            self._workload.reseed(batch)
            losses.append(self._program.run(self._backward, batch, "loss")["loss"].item())
            total = {name: total[name] + each if total else each for name, each in self._program.gradients().items()}
        return losses, {name: each / merge.runs for name, each in total.items()} if merge.averages else total

    def update(self, gradients: Named, sparse: Sparse) -> None:
        feed = {gradient.name: gradients[parameter.name] for parameter, gradient in self._program.pairs}
        self._program.execute(self._update, feed)

    def state(self) -> Tensors:
        return {key: array for key, array in self._program.tensors().items() if key.kind is Kind.STATE}

    def predict(self, batch: Batch) -> Named:
        self._workload.reseed(batch)
        return self._program.run(self._program.inference, batch, *RESULTS)


STRATEGIES = "data_parallel", "static_fleet", "fp16_allreduce", "single"
BY_HARNESS = "get_model left its program undistributed, so fleet inserted the broadcasts and all-reduces afterwards."


class StaticFile(RunnerFile):
    def __init__(self, case: Case, runner: Any, made_up: set[str]) -> None:
        super().__init__(case, runner, made_up)
        self._first: FileProgram | None = None
        shims.apply(shims.in_use(case, ["old_ir_operators"]))  # the reference builds a static program too

    def program(self, variant: Variant, keep_gradients: bool = True) -> FileProgram:
        program = FileProgram(self.case, self.runner, variant, keep_gradients)
        if program.optimizer is None:
            raise UsageError("get_model minimises nothing, so the program would never take a step.")
        self._first = self._first or program
        return program

    @property
    def first(self) -> FileProgram:
        return self._first or self.program("plain")

    @property
    def runs(self) -> int:
        return self.first.merge.runs

    def reader(self, test: bool) -> Any:
        return self.first.test_reader if test else self.first.train_reader

    def shard(self, step: int, number: int | None) -> list[Batch]:
        """One share of a batch of the reader's for each run."""
        share = slice(None) if number is None else slice(number, None, self.case.mesh.shards)
        return [self.batch(ids[share].tolist()) for ids in np.split(np.array(self.ids(step)), self.runs)]

    def plain_model(self, dtype: str) -> PlainProgram:
        return PlainProgram(self, self.program("plain"))


@dataclass
class SelfDistributed(Strategy):
    workload: StaticFile

    def setup(self) -> Setup:
        case = self.case
        if case.strategy.name not in STRATEGIES:
            raise UnsupportedError(f"A static file distributes itself: choose a strategy from {', '.join(STRATEGIES)}.")
        options = any(case.strategy.options.values())
        if options or case.precision != "fp32" or case.passes > 1 or case.recompute or case.loss_factor != 1:
            raise UnsupportedError("A static file settles its own precision, accumulation, passes and loss.")
        if case.world_size > 1 and kinds.is_custom(case.device):
            raise UnsupportedError("Paddle's static programs cannot communicate on a custom device.")
        program = self._of_a_rank()
        if program.merge != self.workload.first.merge:
            raise UnsupportedError("The file merges gradients otherwise on one device than on several.")
        if case.strategy.name == "fp16_allreduce" and not program.has_float16:
            raise UnsupportedError("The file does not use FP16AllReduceOptimizer.")
        wanted = {
            "static_gloo": case.world_size > 1,
            "gloo_fp16_sum": case.world_size > 1 and program.has_float16,
            "old_ir_operators": bool(old_ir.used),
        }
        shims = tuple(name for name, needed in wanted.items() if needed)
        arithmetic = Arithmetic(wire="fp16" if program.has_float16 else None)
        notes = [BY_HARNESS] if program.by_harness else []
        if program.merge.runs > 1:
            notes.append(f"A step is {program.merge.runs} runs of the program, as it merges gradients.")
        return Setup(arithmetic=arithmetic, traits=Traits(evaluates=program.evaluates), shims=shims, notes=(*notes,))

    def _of_a_rank(self) -> FileProgram:
        """As far as it can be built alone. If that fails, the ranks will meet any real error themselves."""
        plain = self.workload.first
        if self.case.world_size == 1:
            return plain
        try:
            with outside.as_first_of(self.case.world_size):
                return self.workload.program("rank")
        except (UnsupportedError, UsageError):
            raise
        except Exception:
            traceback.print_exc()
            return plain

    def run(self, reporter: Reporter) -> None:
        rank = dist.get_rank()
        graph = self.workload.program(
            "rank" if self.case.world_size > 1 else "single device", keep_gradients=reporter.verifying
        )
        graph.initialise(self.case.seed, rank)  # apart, so that a missing broadcast shows
        reporter.follow(Position(rank, {"dp": rank}), lambda: Local(graph.tensors()))
        schedule = optimizer.schedule(graph.optimizer)

        def run(batch: Batch) -> Named:
            if reporter.verifying:
                self.workload.reseed(batch)
            return graph.run(graph.main, batch, "loss", "accuracy")

        with graph.entered():
            if reporter.task.checkpoint is not None:
                scopes.restore(reporter.task.checkpoint, graph.main, schedule, graph.place)
            for step in reporter.steps:
                batches = self.workload.shard(step, rank)
                reporter.offer_checkpoint(step, lambda: scopes.checkpoint(graph.main, schedule))
                reporter.begin(step)
                take_step(reporter, graph.optimizer, batches, run, graph.gradients)
        if reporter.task.mode == "verified" and graph.evaluates:
            test = self.workload.batch(self.workload.ids(0), test=True)
            self.workload.reseed(test)
            reporter.evaluated(graph.run(graph.inference, test, *RESULTS))
