"""A `TestDistRunnerBase`: the file distributes its own program, and its single-device one is the reference."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle.distributed as dist

from suite import compat
from suite.capture import scopes
from suite.capture.reporter import Reporter, StepResult
from suite.case import Case
from suite.compat import old_ir
from suite.errors import UnsupportedError, UsageError
from suite.problems import optimizer
from suite.problems.problem import Batch, fed
from suite.programs.program import Strategy, scored
from suite.programs.runner.base import RunnerFile
from suite.programs.runner.graph import Graph
from suite.record import Arithmetic, Setup, Traits
from suite.trace.arrays import Named, Tensors, keyed
from suite.trace.kinds import LEARNING_RATE, Kind
from suite.trace.mesh import Position
from suite.trace.steps import Local, Sparse

STRATEGIES = "data_parallel", "static_fleet", "fp16_allreduce", "single"
RESULTS = "prediction", "loss", "accuracy"


class StaticFile(RunnerFile):
    def __init__(self, case: Case, runner: Any, made_up: set[str]) -> None:
        super().__init__(case, runner, made_up)
        self._first: Graph | None = None
        compat.apply(compat.in_use(case, ["old_ir_operators"]))  # the reference builds a static program too

    def program(self, single_device: bool, keep_gradients: bool = True) -> Graph:
        program = Graph(self.case, self.runner, single_device, keep_gradients)
        if program.optimizer is None:
            raise UsageError("get_model minimises nothing, so the program would never take a step.")
        self._first = self._first or program
        return program

    def reader(self, test: bool) -> Any:
        program = self._first or self.program(single_device=True)
        return program.test_reader if test else program.train_reader

    def plain_model(self, dtype: str) -> PlainProgram:
        return PlainProgram(self)


@dataclass
class OwnProgram(Strategy):
    problem: StaticFile

    def setup(self) -> Setup:
        case = self.case
        if case.strategy.name not in STRATEGIES:
            raise UnsupportedError(f"A static file distributes itself: choose a strategy from {', '.join(STRATEGIES)}.")
        options = any(case.strategy.options.values())
        if options or case.precision != "fp32" or case.passes > 1 or case.recompute or case.loss_factor != 1:
            raise UnsupportedError("A static file settles its own precision, accumulation, passes and loss.")
        program = self.problem.program(single_device=case.world_size == 1)
        if case.strategy.name == "fp16_allreduce" and not program.has_float16:
            raise UnsupportedError("The file does not use FP16AllReduceOptimizer.")
        wanted = {
            "static_gloo": case.world_size > 1,
            "gloo_fp16_sum": case.world_size > 1 and program.has_float16,
            "old_ir_operators": bool(old_ir.used),
        }
        shims = tuple(name for name, needed in wanted.items() if needed)
        arithmetic = Arithmetic(wire="fp16" if program.has_float16 else None)
        return Setup(arithmetic=arithmetic, traits=Traits(evaluates=program.evaluates), shims=shims)

    def run(self, reporter: Reporter) -> None:
        rank = dist.get_rank()
        graph = self.problem.program(self.case.world_size == 1, keep_gradients=reporter.verifying)
        graph.initialise(self.case.seed, rank)  # apart, so that a missing broadcast shows
        reporter.follow(Position(rank, {"dp": rank}), lambda: Local(graph.tensors()))
        schedule = optimizer.schedule(graph.optimizer)
        with graph.entered():
            if reporter.task.checkpoint is not None:
                scopes.restore(reporter.task.checkpoint, graph.main, schedule, graph.place)
            for step in reporter.steps:
                (batch,) = self.problem.shard(step, rank)
                reporter.offer_checkpoint(step, lambda: scopes.checkpoint(graph.main, schedule))
                reporter.begin(step)
                reporter.end(self._step(graph, batch, reporter))
        if reporter.task.mode == "verified" and graph.evaluates:
            test = self.problem.batch(self.problem.ids(0), test=True)
            self.problem.reseed(test)
            reporter.evaluated(graph.run(graph.inference, test, *RESULTS))

    def _step(self, graph: Graph, batch: Batch, reporter: Reporter) -> StepResult:
        rate = {LEARNING_RATE: np.array(optimizer.learning_rate(graph.optimizer))}
        if reporter.verifying:
            self.problem.reseed(batch)
        metrics = {name: value.item() for name, value in graph.run(graph.main, batch, "loss", "accuracy").items()}
        optimizer.advance(graph.optimizer)
        with reporter.clock.paused():
            result = StepResult(tensors=Local(rate | keyed(Kind.GRADIENT, graph.gradients())), metrics=metrics)
            return scored(result, [batch], [metrics.pop("loss")], fed([batch]) if reporter.verifying else "")


class PlainProgram:
    """The single-device program cut in two at its update, as a `PlainModel`."""

    def __init__(self, problem: StaticFile) -> None:
        program = problem.program(single_device=True)
        program.initialise(problem.case.seed, 0)
        self._problem, self._program, self.optimizer = problem, program, program.optimizer
        self._backward, self._update = program.operators(0, program.update_from), program.operators(program.update_from)

    def load(self, arrays: Named) -> None:
        with self._program.entered():
            for name in arrays.keys() & self._program.named.keys():
                scopes.write(name, arrays[name], self._program.place)

    def read(self, kind: Kind) -> Named:
        return self._program.read(kind)

    def backward(self, batches: list[Batch], loss_scale: float) -> tuple[list[float], Named]:
        (batch,) = batches
        self._problem.reseed(batch)
        return [self._program.run(self._backward, batch, "loss")["loss"].item()], self._program.gradients()

    def update(self, gradients: Named, sparse: Sparse) -> None:
        feed = {gradient.name: gradients[parameter.name] for parameter, gradient in self._program.pairs}
        self._program.execute(self._update, feed)

    def state(self) -> Tensors:
        return {key: array for key, array in self._program.tensors().items() if key.kind is Kind.STATE}

    def predict(self, batch: Batch) -> Named:
        self._problem.reseed(batch)
        return self._program.run(self._program.inference, batch, *RESULTS)
