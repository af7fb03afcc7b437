"""Cutting a single-device network into pipeline stages, by its plan.

Between stages Paddle sends only flat tuples of tensors. One forward pass of the whole model shows which of its inputs,
and which of the layer before's outputs, each argument of each layer is. A stage can then call it as the model does.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle
from paddle import nn
from paddle.distributed.fleet import meta_parallel

from suite.errors import UnsupportedError, UsageError
from suite.patches import Patches
from suite.schema.case import Case
from suite.trace import nests
from suite.workloads import plan
from suite.workloads.base import Batch
from suite.workloads.model import ModelWorkload


def split(network: nn.Layer, case: Case, chunks: int = 1) -> list[list[nn.Layer]]:
    """Consecutive layers for each stage. Every stage gets weights, or its optimizer would have nothing to do.

    With several chunks on each rank, each is a stage here, and the ranks take them in turn.
    """
    if not case.plan.stages:
        raise UnsupportedError("The model has no plan.stages to cut it by.")
    sequence = list(plan.select(network, case.plan.stages, "stages").values())
    planned = {id(parameter) for layer in sequence for parameter in layer.parameters()}
    if left_out := [name for name, parameter in network.named_parameters() if id(parameter) not in planned]:
        raise UsageError(f"model.plan.stages leaves out {left_out[0]}.")
    weighted = [n for n, layer in enumerate(sequence) if any(not p.stop_gradient for p in layer.parameters())]
    count = case.mesh["pp"] * chunks
    if len(weighted) < count:
        cut = f"strategy.pp={case.mesh['pp']}" + (f" x strategy.chunks={chunks}" if chunks > 1 else "")
        raise UsageError(f"{cut} does not divide the model: it has {len(weighted)} layers with weights.")
    starts = [0, *(int(part[0]) for part in np.array_split(weighted, count)[1:])]
    return [sequence[start:end] for start, end in zip(starts, [*starts[1:], None], strict=True)]


class Stage(nn.Layer):
    def __init__(self, sequence: list[nn.Layer], tied: paddle.Tensor | None, first: int, feed: StageInputs) -> None:
        """`first` is the number of its first layer in the plan."""
        super().__init__()
        self._first, self._feed = first, feed
        self.sequence = nn.LayerList(sequence)
        if tied is not None:
            self.tied = tied

    def forward(self, x: Any) -> Any:
        for number, layer in enumerate(self.sequence, self._first):
            x = self._feed.call(number, layer, x)
        return x


class _SharedStage(meta_parallel.SharedLayerDesc):
    """Tells Paddle that stages which are already built share a weight."""

    def __init__(self, stage: Stage) -> None:
        super().__init__("tied", Stage, shared_weight_attr="tied")
        self._stage = stage

    def build_layer(self, **options: Any) -> Stage:
        return self._stage


def tied_weight(groups: list[list[nn.Layer]]) -> tuple[paddle.Tensor | None, list[int]]:
    """The weight that several stages use, if there is one, and those stages."""
    held = [{id(parameter): parameter for layer in group for parameter in layer.parameters()} for group in groups]
    shared = [key for key, users in Counter(key for stage in held for key in stage).items() if users > 1]
    if len(shared) > 1:
        raise UnsupportedError("The model ties more than one weight across stages.")
    users = [number for number, stage in enumerate(held) if shared and shared[0] in stage]
    return (held[users[0]][shared[0]] if shared else None), users


def check_interleaving(groups: list[list[nn.Layer]], case: Case) -> None:
    ranks, users = case.mesh["pp"], tied_weight(groups)[1]
    if ranks < 3:
        raise UnsupportedError("Paddle interleaves only pipelines of at least 3 ranks.")
    if case.passes < ranks or (case.passes >= 2 * ranks and case.passes % ranks):
        raise UnsupportedError(f"Paddle cannot interleave {case.passes} micro-batches over {ranks} ranks.")
    if len({user % ranks for user in users}) < len(users):
        raise UnsupportedError("The model ties a weight across two chunks of one rank.")


def describe(groups: list[list[nn.Layer]], feed: StageInputs) -> list[Any]:
    """The stages, as `PipelineLayer` takes them."""
    tied, users = tied_weight(groups)
    firsts = [sum(map(len, groups[:number])) for number in range(len(groups))]
    built = [Stage(group, tied if n in users else None, firsts[n], feed) for n, group in enumerate(groups)]
    return [_SharedStage(stage) if number in users else stage for number, stage in enumerate(built)]


@dataclass(frozen=True)
class InputSource:
    """Stands for the tensor of this number among the model's inputs, or else among the last layer's outputs."""

    number: int
    is_input: bool = False


CHAINED = [(InputSource(0),), {}]
"""A layer that takes what the one before it gives."""


def _tensors(nest: Any) -> list[paddle.Tensor]:
    return [leaf for leaf in nests.leaves(nest) if isinstance(leaf, paddle.Tensor)]


def learn_routes(workload: ModelWorkload) -> list[Any]:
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
