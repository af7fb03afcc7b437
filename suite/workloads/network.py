"""A workload whose model is an eager network."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import replace
from typing import Any

import paddle

from suite.capture import borrowing, layers, recipes
from suite.trace import spill
from suite.trace.arrays import Named, Tensors
from suite.trace.kinds import Kind
from suite.trace.steps import Sparse
from suite.workloads import optimizer, precision, seeding
from suite.workloads.base import Batch, BoundWorkload, PlainModel


class EagerWorkload(BoundWorkload):
    @abstractmethod
    def build(self) -> tuple[paddle.nn.Layer, Any]:
        """A new network and its optimizer."""

    @abstractmethod
    def loss(self, model: paddle.nn.Layer, optimizer: Any, batch: Batch) -> paddle.Tensor:
        """One forward pass."""

    def predict(self, network: paddle.nn.Layer, batch: Batch) -> Named:
        """For strategies that evaluate."""
        return {}

    def seeded(self) -> tuple[paddle.nn.Layer, Any]:
        """`build`, with the initial weights that the seed gives."""
        with seeding.numpy_initialisers(self.case.seed):
            return self.build()

    def optimizer_for(self, network: paddle.nn.Layer) -> Any:
        """Under O2, this also casts the network's weights."""
        made = optimizer.create(self.case.optimizer, list(layers.parameters(network).values()))
        precision.decorate(self.case, network, made)
        return made

    def plain_model(self, dtype: str) -> PlainModel:
        return EagerModel(self, dtype)


class EagerModel:
    """An eager network and its optimizer, as a `PlainModel`. It gives master weights where it has any."""

    def __init__(self, workload: EagerWorkload, dtype: str) -> None:
        self._workload, self._dtype = workload, dtype
        with precision.default_dtype(dtype):
            self._network, self.optimizer = workload.seeded()
        self._named = layers.parameters(self._network)
        self._sparse: set[str] = set()
        self._trained = {name: each for name, each in self._named.items() if not each.stop_gradient}
        halves = {name: each for name, each in self._trained.items() if each.dtype in layers.HALF}
        with paddle.no_grad():
            self._masters = {
                name: self.optimizer._create_master_weight(each)
                for name, each in halves.items()
                if workload.case.master_weights
            }

    @property
    def network(self) -> paddle.nn.Layer:
        return self._network

    def load(self, arrays: Named) -> None:
        layers.assign(self._named, arrays)
        layers.assign(self._masters, arrays)

    def read(self, kind: Kind) -> Named:
        chosen = {name: value for name, value in self._named.items() if layers.kind(value) is kind}
        return {name: layers.array(self._masters.get(name, value)) for name, value in chosen.items()}

    def backward(self, batches: list[Batch], loss_scale: float) -> tuple[list[float], Named]:
        self._clear()
        losses = []
        with precision.default_dtype(self._dtype):
            for batch in batches:
                self._workload.reseed(batch)
                loss = self._workload.loss(self._network, self.optimizer, batch)
                (loss * (batch.scale * loss_scale)).backward()
                losses.append(loss.item())
        with borrowing.singly():
            found = layers.each_gradient(self._named)
            gradients = {name: spill.copied(each if loss_scale == 1 else each / loss_scale) for name, each in found}
        self._sparse.update(layers.sparse_gradients(self._named))
        self._clear()
        return losses, gradients

    def update(self, gradients: Named, sparse: Sparse) -> None:
        self._clear()
        layers.step(self.optimizer, self._named, gradients, self._rows(gradients) | sparse)
        self._clear()

    def recipe(self, gradients: Named, sparse: Sparse, clip: float | None) -> recipes.Recipe:
        """Of the step that `update` would take, were the optimizer the case's with this `clip`."""
        options = optimizer.options(replace(self._workload.case.optimizer, clip=clip), list(self._trained.values()))
        return replace(recipes.of(self.optimizer, options, self._trained), sparse=self._rows(gradients) | sparse)

    def _rows(self, gradients: Named) -> Sparse:
        return {name: layers.sparse_rows(gradients[name]) for name in self._sparse & gradients.keys()}

    def expect_sparse(self) -> None:
        """For a model that never runs backward, and so cannot see which gradients are sparse."""
        asked = layers.sparse_weights(self._network)
        self._sparse.update(name for name, each in self._named.items() if id(each) in asked)

    def state(self) -> Tensors:
        return layers.state(self.optimizer, self._named | self._masters)

    def predict(self, batch: Batch) -> Named:
        self._network.eval()
        with paddle.no_grad():
            return self._workload.predict(self._network, batch)

    def _clear(self) -> None:
        for parameter in self._named.values():
            if not parameter.stop_gradient and parameter.grad is not None:
                parameter.clear_gradient(False)
