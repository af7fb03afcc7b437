"""The reference's side of a static file."""

from __future__ import annotations

from suite.capture import scopes
from suite.problems.problem import Batch, Problem
from suite.programs.runner.graph import RESULTS, Graph
from suite.trace.arrays import Array, Named, Tensors
from suite.trace.kinds import Kind
from suite.trace.steps import Sparse


class PlainProgram:
    """The single-device program cut in two at its update, as a `PlainModel`."""

    def __init__(self, problem: Problem, program: Graph) -> None:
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
        losses, total, merge = [], dict[str, Array](), self._program.merge
        for batch in batches:
            self._problem.reseed(batch)
            losses.append(self._program.run(self._backward, batch, "loss")["loss"].item())
            total = {name: total[name] + each if total else each for name, each in self._program.gradients().items()}
        return losses, {name: each / merge.runs for name, each in total.items()} if merge.averages else total

    def update(self, gradients: Named, sparse: Sparse) -> None:
        feed = {gradient.name: gradients[parameter.name] for parameter, gradient in self._program.pairs}
        self._program.execute(self._update, feed)

    def state(self) -> Tensors:
        return {key: array for key, array in self._program.tensors().items() if key.kind is Kind.STATE}

    def predict(self, batch: Batch) -> Named:
        self._problem.reseed(batch)
        return self._program.run(self._program.inference, batch, *RESULTS)
