"""A `TestDistRunnerBase`: the file distributes its own program, and its single-device one is the reference."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
import paddle.distributed as dist

from suite import compat
from suite.adapters.runner.problem import RunnerFile
from suite.adapters.runner.program import Program
from suite.case import Case
from suite.compat import old_ir
from suite.errors import UnsupportedError, UsageError
from suite.record import Place, Promise
from suite.training import layers, optimizer, programs
from suite.training.loop import Loop
from suite.training.problem import Batch
from suite.training.strategy import Outcome, Strategy
from suite.training.tensors import LEARNING_RATE, NOT_STATE, Named, Tensors, keyed

STRATEGIES = "data_parallel", "static_fleet", "fp16_allreduce", "single"
RESULTS = "prediction", "loss", "accuracy"


class StaticFile(RunnerFile):
    def __init__(self, case: Case, runner: Any, made_up: set[str]) -> None:
        super().__init__(case, runner, made_up)
        self._first: Program | None = None
        compat.apply(compat.in_use(case, ["old_ir_operators"]))  # the reference builds a static program too

    def program(self, single_device: bool, keep_gradients: bool = True) -> Program:
        program = Program(self.case, self.runner, single_device, keep_gradients)
        if program.optimizer is None:
            raise UsageError("get_model minimises nothing, so the program would never take a step.")
        self._first = self._first or program
        return program

    def reader(self, test: bool) -> Any:
        program = self._first or self.program(single_device=True)
        return program.test_reader if test else program.train_reader

    def strategy(self) -> Strategy:
        return OwnProgram(self)

    def plain_model(self, dtype: str) -> PlainProgram:
        return PlainProgram(self)

    def build(self, *arguments: Any, **options: Any) -> NoReturn:
        raise UnsupportedError("A static file has no eager network.")

    loss = build


@dataclass
class OwnProgram(Strategy):
    problem: StaticFile

    def promise(self) -> Promise:
        case = self.case
        if case.strategy.name not in STRATEGIES:
            raise UnsupportedError(f"A static file distributes itself: choose a strategy from {', '.join(STRATEGIES)}.")
        options = any(case.strategy.options.values())
        if options or case.precision != "fp32" or case.pieces > 1 or case.recompute or case.loss_factor != 1:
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
        return Promise(evaluates=program.evaluates, wire="fp16" if program.has_float16 else None, shims=shims)

    def start(self, loop: Loop) -> None:
        self.place = Place(dp=dist.get_rank())
        self._program = self.problem.program(self.case.world_size == 1, keep_gradients=loop.verifying)
        self._program.initialise(self.case.seed, self.place.dp)  # apart, so that a missing broadcast shows

    def step(self, batches: list[Batch], loop: Loop) -> Outcome:
        program, (batch,) = self._program, batches
        tensors = {LEARNING_RATE: np.array(optimizer.learning_rate(program.optimizer))}
        if loop.verifying:
            self.problem.reseed(batch)
        metrics = {name: value.item() for name, value in program.run(program.main, batch, "loss", "accuracy").items()}
        optimizer.advance(program.optimizer)
        with loop.clock.paused():
            tensors |= keyed("gradient", program.gradients())
        return Outcome(metrics.pop("loss"), tensors, metrics=metrics)

    def evaluate(self, loop: Loop) -> Named:
        batch = self.problem.batch(self.problem.ids(0), test=True)
        self.problem.reseed(batch)
        return self._program.run(self._program.inference, batch, *RESULTS)

    def tensors(self) -> Tensors:
        return self._program.tensors()

    def checkpoint(self) -> bytes:
        with self._program.entered():
            return programs.checkpoint(self._program.main, self._program.optimizer)

    def restore(self, checkpoint: bytes) -> None:
        with self._program.entered():
            programs.restore(checkpoint, self._program.optimizer, self._program.place)


class PlainProgram:
    """The single-device program cut in two at its update, behind the calls of the reference's `EagerModel`."""

    def __init__(self, problem: StaticFile) -> None:
        program = problem.program(single_device=True)
        program.initialise(problem.case.seed, 0)
        self._problem, self._program, self.optimizer = problem, program, program.optimizer
        self._backward, self._update = program.operators(0, program.update_from), program.operators(program.update_from)

    def load(self, arrays: Named) -> None:
        with self._program.entered():
            for name in arrays.keys() & self._program.named.keys():
                programs.write(name, arrays[name], self._program.place)

    def read(self, kind: str) -> Named:
        return self._program.read(kind)

    def backward(self, batches: list[Batch], loss_scale: float) -> tuple[list[float], Named]:
        (batch,) = batches
        self._problem.reseed(batch)
        return [self._program.run(self._backward, batch, "loss")["loss"].item()], self._program.gradients()

    def update(self, gradients: Named, sparse: layers.Sparse) -> None:
        feed = {gradient.name: gradients[parameter.name] for parameter, gradient in self._program.pairs}
        self._program.execute(self._update, feed)

    def state(self) -> Tensors:
        return {key: array for key, array in self._program.tensors().items() if key.kind not in NOT_STATE}

    def predict(self, batch: Batch) -> Named:
        self._problem.reseed(batch)
        return self._program.run(self._program.inference, batch, *RESULTS)
