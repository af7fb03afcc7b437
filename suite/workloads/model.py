"""A `Workload` with its case's data and optimizer."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle

from suite.devices import room
from suite.errors import UnsupportedError
from suite.schema.case import Case
from suite.schema.messages import Pool
from suite.trace import nests
from suite.trace.arrays import Array, Named
from suite.workload import Workload
from suite.workloads import contract, footprint, precision
from suite.workloads.base import Batch
from suite.workloads.network import EagerWorkload


def are_classes(labels: Any) -> bool:
    """One class for each sample, so that there is an accuracy to compute."""
    return isinstance(labels, np.ndarray) and labels.shape[1:] == (1,) and labels.dtype.kind == "i"


class ModelWorkload(EagerWorkload):
    def __init__(self, case: Case, definition: Workload, pool: Pool | None = None) -> None:
        super().__init__(case)
        self.definition, self._pool = definition, pool
        self._room: room.Room | None = None
        """What the next network must fit in. Only the inspector looks."""
        self.reference = definition.reference
        self.ragged = type(definition).terms is not Workload.terms

    def network(self) -> paddle.nn.Layer:
        def build() -> paddle.nn.Layer:
            return contract.checked_network(self.definition, self.definition.network())

        limit, self._room = self._room, None
        if not limit:
            return build()
        network = footprint.built_within(limit, self.case, build)
        self.weights = footprint.size_of(network).weights
        return network

    def build(self) -> tuple[paddle.nn.Layer, Any]:
        network = self.network()
        return network, self.optimizer_for(network)

    def examine(self) -> None:
        contract.check_samples(self.definition)
        self._room = room.host() if self.case.on_host else None
        if self.case.data.name != "synthetic" and not self.input_shape():
            raise UnsupportedError(f"data={self.case.data.name} needs a model whose input is one array of one shape.")

    @functools.cached_property
    def _examples(self) -> list[tuple[Any, Any]]:
        return contract.samples(self.definition)

    @functools.cached_property
    def fixed_shapes(self) -> bool:
        """Whether batches of one size all have the same shapes, as far as a few samples tell."""
        return contract.same_shapes([contract.collated(self.definition, [sample]) for sample in self._examples])

    def input_shape(self) -> tuple[int, ...]:
        first = self._examples[0][0]
        return first.shape if isinstance(first, np.ndarray) and self.fixed_shapes else ()

    def input_size(self) -> int:
        return sum(array.size for array in nests.leaves(self._examples[0][0]))

    def batch(self, ids: Sequence[int], test: bool = False) -> Batch:
        inputs, labels = contract.collated(self.definition, [self._sample(position, test) for position in ids])
        return self._counted(ids, self._cast(inputs), self._cast(labels))

    def _counted(self, ids: Sequence[int], inputs: Any, labels: Any) -> Batch:
        return Batch(tuple(ids), inputs, labels, int(self.definition.terms(labels)) if self.ragged else len(ids))

    def micro_batches(self, ids: list[list[int]]) -> list[Batch]:
        """A pipeline's must all have one shape, so they are collated together, and then cut."""
        if self.case.mesh["pp"] == 1 or contract.stacks(self.definition):
            return super().micro_batches(ids)
        whole = self.batch(list(itertools.chain(*ids)))
        pair, size = (whole.inputs, whole.labels), len(ids[0])
        if any(array.shape[:1] != (len(whole.ids),) for array in nests.leaves(pair)):
            raise UnsupportedError(
                "A pipeline cuts batches along their first axis, so `collate` must put samples there."
            )
        return [
            self._counted(own, *nests.mapped(lambda array, n=number: array[n * size : (n + 1) * size], pair))
            for number, own in enumerate(ids)
        ]

    def _sample(self, position: int, test: bool) -> tuple[Any, Any]:
        if self._pool is None:
            rng = np.random.default_rng([self.case.seed, 2 + test, position])
            return contract.checked_pair(self.definition, "sample", self.definition.sample(rng))
        items = self._pool.test if test else self._pool.train
        row = position % len(items.labels)
        item = np.frombuffer(items.content, np.uint8).reshape(-1, *items.shape)[row]
        if self._pool.kind == "text":
            made = self.definition.from_data(item[: items.labels[row]], np.array([0]))
        else:
            pixels = (item / 127.5 - 1).reshape(self.input_shape())
            made = self.definition.from_data(pixels, np.array([items.labels[row]]))
        return contract.checked_pair(self.definition, "from_data", made)

    def _cast(self, nest: Any) -> Any:
        """To the case's floats, and int64. Within a dict or a tuple, a mask of booleans stays one."""

        def cast(array: Array) -> Array:
            if array.dtype.kind == "b" and array is not nest:
                return array
            return array.astype(precision.dtype(self.case) if array.dtype.kind == "f" else np.int64)

        return nests.mapped(cast, nest)

    def loss(self, model: paddle.nn.Layer, optimizer: Any, batch: Batch) -> paddle.Tensor:
        with precision.autocast(self.case):
            loss = self.definition.loss(nests.call(model, self.tensors(batch.inputs)), self.tensors(batch.labels))
        return contract.checked_loss(self.definition, loss)

    @staticmethod
    def tensors(nest: Any) -> Any:
        def tensor(array: Array) -> paddle.Tensor:
            # The default dtype differs from the array's only where the reference repeats a step in float64.
            dtype = paddle.get_default_dtype() if array.dtype.kind == "f" else array.dtype
            return paddle.to_tensor(array.astype(dtype, copy=False))

        return nests.mapped(tensor, nest)

    def predict(self, network: paddle.nn.Layer, batch: Batch) -> Named:
        output = nests.call(network, self.tensors(batch.inputs))
        results = {
            "prediction": output.numpy(),
            "loss": self.definition.loss(output, self.tensors(batch.labels)).numpy(),
        }
        if are_classes(batch.labels):
            results["accuracy"] = np.mean(results["prediction"].argmax(1) == batch.labels[:, 0])
        return results
