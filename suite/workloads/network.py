"""A workload whose model is an eager network."""

from __future__ import annotations

import copy
import math
from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import paddle

from suite.capture import layers
from suite.trace import spill
from suite.trace.arrays import Array, Named, Tensors, distance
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


def _is_wider(gradient: Any, weight: paddle.Tensor) -> bool:
    return weight.dtype in layers.HALF and distance(layers.array(layers.like(gradient, weight)), gradient) > 0


def _square(gradient: paddle.Tensor) -> float:
    """Its squared norm by Paddle's own kernel, whose long sums round as the ranks' do."""
    if gradient.is_selected_rows():
        gradient = layers.merged_rows(gradient)
    wide = gradient.astype("float32") if gradient.dtype in layers.HALF else gradient
    return paddle.nn.clip._squared_l2_norm(wide).item()


class EagerModel:
    """An eager network and its optimizer, as a `PlainModel`. It gives master weights where it has any."""

    def __init__(self, workload: EagerWorkload, dtype: str) -> None:
        self._workload, self._dtype = workload, dtype
        with precision.default_dtype(dtype):
            self._network, self.optimizer = workload.seeded()
        self._named = layers.parameters(self._network)
        self._sparse: set[str] = set()
        self._parked: list[tuple[paddle.Tensor, Array]] = []
        halves = {
            name: each for name, each in self._named.items() if each.dtype in layers.HALF and not each.stop_gradient
        }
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
        gradients = layers.gradients(self._named)
        self._sparse.update(layers.sparse_gradients(self._named))
        self._clear()
        if loss_scale != 1:
            gradients = {name: spill.kept(gradient / loss_scale) for name, gradient in gradients.items()}
        return losses, gradients

    def update(self, gradients: Named, sparse: Sparse) -> None:
        self._clear()
        merged = {name: layers.sparse_rows(gradients[name]) for name in self._sparse & gradients.keys()}
        self._unpark()
        if any(_is_wider(gradient, self._named[name]) for name, gradient in gradients.items()):
            # As `main_grad` has it: a half-precision weight cannot hold its float32 gradient.
            pairs = [(self._named[name], paddle.to_tensor(gradient)) for name, gradient in gradients.items()]
            with paddle.no_grad():
                self.optimizer._apply_optimize(None, None, pairs)
        else:
            layers.give_gradients(self._named, gradients, merged | sparse)
            self.optimizer.step()
        self._clear()

    def with_optimizer_of(self, workload: EagerWorkload) -> EagerModel:
        """The same network, not a copy of it, under a new optimizer. Not for a model with master weights."""
        other = copy.copy(self)
        other.optimizer, other._parked = workload.optimizer_for(self._network), []
        return other

    def expect_sparse(self) -> None:
        """For a model that never runs backward, and so cannot see which gradients are sparse."""
        asked = layers.sparse_weights(self._network)
        self._sparse.update(name for name, each in self._named.items() if id(each) in asked)

    def clip_with_others(self, elsewhere: Callable[[float], float]) -> None:
        """For a model that is given some of the gradients. `elsewhere` trades their squared norm for the rest's."""
        clip = self.optimizer._grad_clip

        def with_others(pairs: list[tuple[paddle.Tensor, paddle.Tensor]]) -> Any:
            rest = elsewhere(sum(_square(each) for weight, each in pairs if getattr(weight, "need_clip", True)))
            stand_in = paddle.full([1], math.sqrt(rest), "float64" if self._dtype == "float64" else "float32")
            return clip([*pairs, (stand_in, stand_in)])[:-1]

        self.optimizer._grad_clip = with_others

    def park(self) -> None:
        """Take the optimizer's state off the device until it is next used."""
        for tensor in layers.accumulators(self.optimizer, self._named).values():
            if math.prod(tensor.shape) > 1 and tensor._is_initialized():
                self._parked.append((tensor, layers.array(tensor)))
                tensor._clear_data()

    def _unpark(self) -> None:
        while self._parked:
            tensor, values = self._parked.pop()
            layers.like(values, tensor)._share_buffer_to(tensor)

    def state(self) -> Tensors:
        self._unpark()
        return layers.state(self.optimizer, self._named | self._masters)

    def predict(self, batch: Batch) -> Named:
        self._network.eval()
        with paddle.no_grad():
            return self._workload.predict(self._network, batch)

    def _clear(self) -> None:
        for parameter in self._named.values():
            if not parameter.stop_gradient and parameter.grad is not None:
                parameter.clear_gradient(False)
