"""Reading and writing an eager network's tensors by the names that the model gives them."""

from __future__ import annotations

import fnmatch
from typing import Any

import numpy as np
import paddle
from paddle import nn

from suite.case import Plan
from suite.errors import UsageError, suggestion
from suite.training.tensors import Array, Key, Named, Tensors

Parameters = dict[str, paddle.Tensor]
Sparse = dict[str, tuple[list[int], Array]]
"""Sparse gradients as row numbers, which may repeat, and rows."""


def parameters(network: nn.Layer) -> Parameters:
    """Weights, frozen parameters and buffers. A tied weight appears once, under its first name."""
    saved = network.state_dict()
    return dict(network.named_parameters()) | {name: each for name, each in network.named_buffers() if name in saved}


def kind(parameter: paddle.Tensor) -> str:
    # Batch norm's running statistics are frozen parameters in Paddle, not buffers.
    return "buffer" if parameter.stop_gradient else "weight"


def values(named: Parameters) -> Tensors:
    return {Key(kind(parameter), name): parameter.numpy() for name, parameter in named.items()}


def assign(named: Parameters, arrays: Named) -> None:
    for name, array in arrays.items():
        if name in named:
            named[name].set_value(array.astype(str(named[name].dtype).rpartition(".")[2], copy=False))


def dense(gradient: paddle.Tensor, shape: list[int]) -> Array:
    if not gradient.is_selected_rows():
        return gradient.numpy()
    rows = gradient.numpy()
    whole = np.zeros(shape, rows.dtype)
    np.add.at(whole, gradient.rows(), rows)
    return whole


def gradients(named: Parameters) -> Named:
    held = {name: parameter for name, parameter in named.items() if not parameter.stop_gradient}
    return {name: dense(p.grad, p.shape) for name, p in held.items() if p.grad is not None}


def sparse_gradients(named: Parameters) -> Sparse:
    held = {name: p.grad for name, p in named.items() if not p.stop_gradient and p.grad is not None}
    return {name: (each.rows(), each.numpy()) for name, each in held.items() if each.is_selected_rows()}


def sparse_rows(gradient: Array) -> tuple[list[int], Array]:
    rows = np.flatnonzero(gradient.any(axis=1)).tolist() or [0]
    return rows, gradient[rows]


def give_gradients(named: Parameters, gradients: Named, sparse: Sparse) -> None:
    """A sparse gradient stays sparse: optimizers round it row by row, and some leave the other rows alone."""
    for name, gradient in gradients.items():
        if name in sparse:
            rows, values = map(paddle.to_tensor, sparse[name])
            nn.functional.embedding(rows, named[name], sparse=True).backward(values)
        else:
            named[name].grad = paddle.to_tensor(gradient)


def accumulators(optimizer: Any, named: Parameters) -> dict[Key, Any]:
    """The optimizer's state for those of `named` that it updates here, eager or static."""
    return {
        Key(slot, name): by_variable[parameter.name]
        for slot, by_variable in optimizer._accumulators.items()
        for name, parameter in named.items()
        if parameter.name in by_variable
    }


def state(optimizer: Any, named: Parameters) -> Tensors:
    return {key: tensor.numpy() for key, tensor in accumulators(optimizer, named).items()}


def select(network: nn.Layer, patterns: list[str], key: str) -> dict[str, nn.Layer]:
    """The sublayers that a plan's entries name, in the entries' order. `*` stands for one level."""
    layers = dict(network.named_sublayers())
    found: dict[str, nn.Layer] = {}
    for pattern in patterns:
        names = [name for name in fnmatch.filter(layers, pattern) if name.count(".") == pattern.count(".")]
        if not names:
            raise UsageError(f"model.plan.{key} names {pattern}, which is no sublayer.{suggestion(pattern, layers)}")
        found |= {name: layers[name] for name in names}
    return found


def stages(network: nn.Layer, plan: Plan) -> list[nn.Layer]:
    """The planned stages, or with no plan the network's own children."""
    return list(select(network, plan.stages, "stages").values()) or list(network.children())
