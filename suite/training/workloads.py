"""A `Workload` with its case's data and optimizer."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle

from suite.case import Case
from suite.errors import UsageError
from suite.messages import Pool
from suite.training import components, contract, precision
from suite.training.problem import Batch, Problem
from suite.training.tensors import Array, Named
from suite.workload import Workload


def load(case: Case, pool: Pool | None = None) -> Problem:
    """What the case's `model` names: a workload, or an adapter that makes a problem of a user's file."""
    model = components.build("model", case.model)
    if isinstance(model, Workload):
        problem: Problem = WorkloadProblem(case, model)
    elif hasattr(model, "problem"):
        problem = model.problem(case)
    else:
        raise UsageError(f"model._target_ is {case.model.target}, which is not a subclass of suite.Workload.")
    problem.pool = pool
    return problem


def are_classes(labels: Array) -> bool:
    """One class for each sample, so that there is an accuracy to compute."""
    return labels.shape[1:] == (1,) and labels.dtype.kind == "i"


class WorkloadProblem(Problem):
    def __init__(self, case: Case, workload: Workload) -> None:
        super().__init__(case)
        self.workload = workload
        self.reference = workload.reference
        self.ragged = type(workload).terms is not Workload.terms
        self._shape: tuple[int, ...] = ()

    def network(self) -> paddle.nn.Layer:
        return contract.checked_network(self.workload, self.workload.network())

    def build(self) -> tuple[paddle.nn.Layer, Any]:
        network = self.network()
        return network, self.optimizer_for(network)

    def examine(self) -> None:
        contract.check_samples(self.workload)

    def input_shape(self) -> tuple[int, ...]:
        self._shape = self._shape or np.asarray(self.workload.sample(np.random.default_rng(0))[0]).shape
        return self._shape

    def batch(self, ids: Sequence[int], test: bool = False) -> Batch:
        samples = [self._sample(position, test) for position in ids]
        inputs, labels = (self._cast(np.stack(column)) for column in zip(*samples, strict=True))
        return Batch(tuple(ids), inputs, labels, int(self.workload.terms(labels)))

    def _sample(self, position: int, test: bool) -> tuple[Array, Array]:
        if self.pool is None:
            return self.workload.sample(np.random.default_rng([self.case.seed, 2 + test, position]))
        items = self.pool.test if test else self.pool.train
        row = position % len(items.labels)
        item = np.frombuffer(items.content, np.uint8).reshape(-1, *items.shape)[row]
        if self.pool.kind == "text":
            return self.workload.from_data(item[: items.labels[row]], np.array([0]))
        return self.workload.from_data((item / 127.5 - 1).reshape(self.input_shape()), np.array([items.labels[row]]))

    def _cast(self, array: Array) -> Array:
        return array.astype(precision.dtype(self.case) if array.dtype.kind == "f" else np.int64)

    def loss(self, model: paddle.nn.Layer, optimizer: Any, batch: Batch) -> paddle.Tensor:
        with precision.autocast(self.case):
            loss = self.workload.loss(model(self.tensor(batch.inputs)), self.tensor(batch.labels))
        return contract.checked_loss(self.workload, loss)

    @staticmethod
    def tensor(array: Array) -> paddle.Tensor:
        # The default dtype differs from the array's only in the reference's float64 twin.
        dtype = paddle.get_default_dtype() if array.dtype.kind == "f" else array.dtype
        return paddle.to_tensor(array.astype(dtype, copy=False))

    def predict(self, network: paddle.nn.Layer, batch: Batch) -> Named:
        output = network(self.tensor(batch.inputs))
        results = {"prediction": output.numpy(), "loss": self.workload.loss(output, self.tensor(batch.labels)).numpy()}
        if are_classes(batch.labels):
            results["accuracy"] = np.mean(results["prediction"].argmax(1) == batch.labels[:, 0])
        return results
