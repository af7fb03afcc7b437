"""How a model's inputs reach the layers of its plan, so that a pipeline can call those layers as the model does.

Between stages Paddle sends only flat tuples of tensors. One forward pass of the whole model shows which of its inputs,
and which of the layer before's outputs, each argument of each layer is.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle

from suite.errors import UnsupportedError
from suite.patches import Patches
from suite.trace import nests
from suite.workloads import plan
from suite.workloads.base import Batch
from suite.workloads.model import ModelWorkload


@dataclass(frozen=True)
class InputSource:
    """Stands for the tensor of this number among the model's inputs, or else among the last layer's outputs."""

    number: int
    is_input: bool = False


CHAINED = [(InputSource(0),), {}]
"""A layer that takes what the one before it gives."""


def _tensors(nest: Any) -> list[paddle.Tensor]:
    return [leaf for leaf in nests.leaves(nest) if isinstance(leaf, paddle.Tensor)]


def learn(workload: ModelWorkload) -> list[Any]:
    """The arguments and keywords of each planned layer, then the model's output, with sources for their tensors."""
    network, inputs = workload.network(), workload.tensors(workload.batch(workload.ids(0)[:2]).inputs)
    routes, latest = [], _tensors(inputs)

    def sources(nest: Any, user: str) -> Any:
        known = {id(each): InputSource(number, True) for number, each in enumerate(_tensors(inputs))}
        known |= {id(each): InputSource(number) for number, each in enumerate(latest)}
        strangers = [each for each in _tensors(nest) if id(each) not in known]
        if len(strangers) == len(latest) == 1:  # a cast or a reshape, perhaps. If it matters, `loss` will say so.
            known[id(strangers[0])] = InputSource(0)
        elif strangers:
            raise UnsupportedError(f"{user} takes a tensor that is no input, nor an output of the stage before it.")
        return nests.mapped(lambda leaf: known[id(leaf)] if isinstance(leaf, paddle.Tensor) else leaf, nest)

    planned = plan.select(network, workload.case.plan.stages, "stages")
    with Patches("learning a plan") as patches, paddle.no_grad():
        for name, layer in planned.items():

            @patches.around(layer, "forward")
            def _(forward: Any, /, *arguments: Any, _name: str = name, **options: Any) -> Any:
                nonlocal latest
                routes.append(sources([arguments, options], f"The stage {_name}"))
                latest = _tensors(output := forward(*arguments, **options))
                return output

        network.eval()
        output = sources(nests.call(network, inputs), "The model's output")
    return [*(routes if len(routes) == len(planned) else [CHAINED] * len(planned)), output]


class StageInputs:
    """One step's micro-batches. Every stage reads them, so only the outputs of layers cross between ranks."""

    def __init__(self, routes: list[Any]) -> None:
        self._routes = routes
        self.batches: list[Batch] = []
        self._calls: Counter[int] = Counter()

    def load(self, batches: list[Batch]) -> list[Any]:
        """Start a step, and return what `train_batch` takes."""
        self.batches, self._calls = batches, Counter()
        return [_joined([batch.inputs for batch in batches]), _joined([batch.labels for batch in batches])]

    def call(self, number: int, layer: paddle.nn.Layer, given: Any) -> Any:
        """Call the plan's layer of this number on the next micro-batch."""
        if number == 0:
            given = restored(given, self.batches[self._calls[0]].inputs)
        arguments, options = self._filled(number, given)
        output = _tensors(layer(*arguments, **options))
        return output[0] if len(output) == 1 else tuple(output)

    def output(self, given: Any) -> Any:
        return self._filled(len(self._routes) - 1, given)

    def _filled(self, number: int, given: Any) -> Any:
        latest, inputs = _tensors(given), list(nests.leaves(self.batches[self._calls[number]].inputs))
        self._calls[number] += 1

        def fill(leaf: Any) -> Any:
            if not isinstance(leaf, InputSource):
                return leaf
            return paddle.to_tensor(inputs[leaf.number]) if leaf.is_input else latest[leaf.number]

        return nests.mapped(fill, self._routes[number])


def _joined(parts: list[Any]) -> Any:
    """Paddle cuts micro-batches only from tensors that have a second axis."""
    arrays = nests.leaves(nests.mapped(lambda *each: np.concatenate(each), *parts))
    tensors = [paddle.to_tensor(array if array.ndim > 1 else array[:, None]) for array in arrays]
    return tensors[0] if len(tensors) == 1 else tuple(tensors)


def restored(cut: Any, like: Any) -> Any:
    """A micro-batch that Paddle has cut, in the nest and the shapes that it had."""
    pairs = zip(nests.leaves(cut), nests.leaves(like), strict=True)
    return nests.refilled(like, (tensor.reshape(array.shape) for tensor, array in pairs))
