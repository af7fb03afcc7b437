"""Cutting a single-device network into pipeline stages, by its plan."""

from __future__ import annotations

from collections import Counter
from typing import Any

import numpy as np
import paddle
from paddle import nn
from paddle.distributed.fleet import meta_parallel

from suite.errors import UnsupportedError, UsageError
from suite.programs.strategies.routes import StageInputs
from suite.schema.case import Case
from suite.workloads import plan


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


def describe(groups: list[list[nn.Layer]], feed: StageInputs) -> tuple[list[Stage], list[Any]]:
    """The stages, and what `PipelineLayer` takes for them."""
    tied, users = tied_weight(groups)
    firsts = [sum(map(len, groups[:number])) for number in range(len(groups))]
    built = [Stage(group, tied if n in users else None, firsts[n], feed) for n, group in enumerate(groups)]
    return built, [_SharedStage(stage) if number in users else stage for number, stage in enumerate(built)]
