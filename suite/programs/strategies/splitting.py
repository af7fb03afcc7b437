"""Putting fleet's tensor-parallel layers into a single-device network, by its plan."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import paddle
from paddle import nn
from paddle.distributed import fleet
from paddle.distributed.fleet import meta_parallel
from paddle.distributed.fleet.layers.mpu import mp_ops

from suite.capture import groups, layers
from suite.errors import UnsupportedError, UsageError
from suite.schema.case import Case
from suite.trace.placements import part_of
from suite.workloads import plan

KINDS = {"column": (nn.Linear, -1), "row": (nn.Linear, -2), "vocabulary": (nn.Embedding, -2)}
"""The layer that each key of a plan takes, and the axis along which its weight is cut."""


def chosen(network: nn.Layer, case: Case) -> dict[str, tuple[str, nn.Layer]]:
    """The layers to cut, by name, each with its kind."""
    found, parts = {}, case.mesh["mp"]
    for kind, (expected, axis) in KINDS.items():
        for name, layer in plan.select(network, getattr(case.plan, kind), kind).items():
            if not isinstance(layer, expected):
                raise UsageError(f"model.plan.{kind} names {name}, which is not a {expected.__name__} layer.")
            if layer.weight.shape[axis] % parts:
                raise UsageError(f"strategy.mp={parts} does not divide {name}.weight, of shape {layer.weight.shape}.")
            found[name] = kind, layer
    for name, size in case.plan.divisible.items():
        if size % parts:
            raise UsageError(f"strategy.mp={parts} does not divide the model's {size} {name}.")
    if not found:
        raise UnsupportedError("The model has no plan.column, plan.row or plan.vocabulary to cut it by.")
    return found


def apply(network: nn.Layer, case: Case, special: Callable[[str, Any], nn.Layer | None] = lambda *_: None) -> None:
    """Replace the layers in place, keeping their values. `special` may choose the layer for a kind and a whole one."""
    group = fleet.get_hybrid_communicate_group().get_model_parallel_group()
    for name, (kind, whole) in chosen(network, case).items():
        # Column layers feed row layers their slices. With no row layer to follow, they gather their output.
        part = special(kind, whole) or _parallel(kind, whole, gather=not case.plan.row)
        for key, parameter in whole.named_parameters():
            own = getattr(part, key)
            layers.assign({key: own}, {key: part_of(layers.array(parameter), groups.placements(own)).copy()})
            own.stop_gradient = parameter.stop_gradient
        replace_layer(network, name, part)
        _retie(network, whole.weight, part.weight, group)


def slices_may_cross(network: nn.Layer, case: Case, stages: list[list[nn.Layer]]) -> bool:
    """Whether a stage ends in a column layer or begins with a row layer, by the order in which they are defined."""
    kinds = {id(layer): kind for kind, layer in chosen(network, case).values()}
    cut = [
        [kinds[id(each)] for layer in stage for each in layer.sublayers(include_self=True) if id(each) in kinds]
        for stage in stages
    ]
    ends, begins = (each[-1:] for each in cut[:-1]), (each[:1] for each in cut[1:])
    return bool(case.plan.row) and (["column"] in ends or ["row"] in begins)


def replace_layer(network: nn.Layer, name: str, layer: nn.Layer) -> None:
    parent, _, last = name.rpartition(".")
    setattr(dict(network.named_sublayers(include_self=True))[parent], last, layer)


def _parallel(kind: str, whole: nn.Layer, gather: bool) -> nn.Layer:
    if kind == "vocabulary":
        return meta_parallel.VocabParallelEmbedding(*whole.weight.shape)
    if kind == "column":
        return meta_parallel.ColumnParallelLinear(
            *whole.weight.shape, has_bias=whole.bias is not None, gather_output=gather
        )
    return meta_parallel.RowParallelLinear(*whole.weight.shape, has_bias=whole.bias is not None, input_is_parallel=True)


def _retie(network: nn.Layer, whole: paddle.Tensor, part: paddle.Tensor, group: Any) -> None:
    """An output layer that is tied to a cut embedding scores its slice of the vocabulary, and gathers the rest."""

    def gathered(forward: Any, x: paddle.Tensor) -> paddle.Tensor:
        return mp_ops._c_concat(forward(mp_ops._c_identity(x, group=group)), group=group)

    for layer in network.sublayers():
        for key in [key for key, parameter in layer._parameters.items() if parameter is whole]:
            setattr(layer, key, part)
            layer.forward = functools.partial(gathered, layer.forward)
