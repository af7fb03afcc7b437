"""Reading and writing an eager network's tensors by the names that the model gives them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import paddle
from paddle import nn

from suite.capture import borrowing, in_flight
from suite.trace import spill
from suite.trace.arrays import Array, Named, Tensors, distance
from suite.trace.kinds import Key, Kind
from suite.trace.steps import Sparse

Parameters = dict[str, paddle.Tensor]
HALF = paddle.float16, paddle.bfloat16


def parameters(network: nn.Layer) -> Parameters:
    """Weights, frozen parameters and buffers. A tied weight appears once, under its first name."""
    saved = network.state_dict()
    return dict(network.named_parameters()) | {name: each for name, each in network.named_buffers() if name in saved}


def is_trained(parameter: paddle.Tensor) -> bool:
    # SyncBatchNorm's kernel updates its statistics in place, and Paddle then no longer marks them as frozen.
    return not parameter.stop_gradient and (not isinstance(parameter, paddle.Tensor) or parameter.is_leaf)


def kind(parameter: paddle.Tensor) -> Kind:
    # Batch norm's running statistics are frozen parameters in Paddle, not buffers.
    return Kind.WEIGHT if is_trained(parameter) else Kind.BUFFER


def dtype_name(tensor: paddle.Tensor) -> str:
    return str(tensor.dtype).rpartition(".")[2]


def is_readable(value: Any) -> bool:
    return isinstance(value, paddle.Tensor) and value.is_dense() and value._is_initialized()


def array(tensor: paddle.Tensor) -> Array:
    """Half precision is widened, which loses nothing: NumPy has no bfloat16."""
    if (lent := borrowing.of_eager(tensor)) is not None:
        return lent
    with in_flight.landed(tensor):
        values = tensor.numpy()
    if tensor.dtype == paddle.bfloat16:
        values = (values.astype(np.uint32) << 16).view(np.float32)
    return borrowing.held(values.astype(np.float32) if tensor.dtype == paddle.float16 else values)


def like(values: Array, model: paddle.Tensor) -> paddle.Tensor:
    """A tensor of the other's dtype."""
    tensor = paddle.to_tensor(values).astype(model.dtype)
    spill.let_go()
    return tensor


def own_part(leaf: Any) -> Any:
    """What this rank holds of a distributed tensor. Anything else is all its own."""
    return leaf._local_value() if isinstance(leaf, paddle.Tensor) and leaf.is_dist() else leaf


def overwrite(tensor: paddle.Tensor, values: Array) -> None:
    """In place, in a process that is alone. There, the one part of a distributed tensor is all of it."""
    part = own_part(tensor)
    if spill.is_large(values) and tuple(part.shape) == values.shape and part.is_contiguous() and part is tensor:
        assign({"": part}, {"": values})  # which makes no tensor on the way
    else:
        part.copy_(like(values, tensor), True)


def values(named: Parameters) -> Tensors:
    return {Key(kind(parameter), name): array(parameter) for name, parameter in named.items()}


def assign(named: Parameters, arrays: Named) -> None:
    for name, given in arrays.items():
        if (tensor := named.get(name)) is not None:
            dtype = "float32" if tensor.dtype in HALF else dtype_name(tensor)
            given = given.astype(dtype, copy=False)
            tensor.set_value(like(given, tensor) if tensor.dtype in HALF else given)
            spill.let_go()


def gradient_of(parameter: paddle.Tensor) -> paddle.Tensor | None:
    """Mixed precision may keep it in float32, beside the parameter."""
    main = getattr(parameter, "main_grad", None)
    return parameter.grad if main is None else main


def dense(gradient: paddle.Tensor, shape: list[int]) -> Array:
    if not gradient.is_selected_rows():
        return array(gradient)
    rows = array(gradient)
    whole = np.zeros(shape, rows.dtype)
    np.add.at(whole, gradient.rows(), rows)
    return borrowing.held(whole)


def held_gradients(named: Parameters) -> Parameters:
    held = {name: gradient_of(parameter) for name, parameter in named.items() if is_trained(parameter)}
    return {name: gradient for name, gradient in held.items() if gradient is not None}


def gradients(named: Parameters) -> Named:
    return dict(each_gradient(named))


def each_gradient(named: Parameters) -> Iterator[tuple[str, Array]]:
    return ((name, dense(gradient, named[name].shape)) for name, gradient in held_gradients(named).items())


def sparse_gradients(named: Parameters) -> Sparse:
    return {name: (each.rows(), array(each)) for name, each in held_gradients(named).items() if each.is_selected_rows()}


def merged_rows(gradient: paddle.Tensor) -> paddle.Tensor:
    """Each distinct row of a sparse gradient, which is what clipping takes the norm of."""
    return paddle.nn.clip.get_tensor_from_selected_rows(paddle.nn.clip.merge_selected_rows(gradient))


def sparse_weights(network: nn.Layer) -> set[int]:
    """The `id` of each weight whose layer asks for a sparse gradient."""
    return {id(each.weight) for each in network.sublayers(True) if isinstance(each, nn.Embedding) and each._sparse}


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
            named[name].grad = like(gradient, named[name])


def step(optimizer: Any, named: Parameters, gradients: Named, sparse: Sparse) -> None:
    """The optimizer's, with these gradients."""
    if any(named[n].dtype in HALF and distance(array(like(each, named[n])), each) > 0 for n, each in gradients.items()):
        # As `main_grad` has it: a half-precision weight cannot hold its float32 gradient.
        with paddle.no_grad():
            optimizer._apply_optimize(None, None, [(named[n], paddle.to_tensor(each)) for n, each in gradients.items()])
    else:
        give_gradients(named, gradients, sparse)
        optimizer.step()


def accumulators(optimizer: Any, named: Parameters) -> dict[Key, Any]:
    """The optimizer's state for those of `named` that it updates whole, eager or static."""
    return {
        Key(Kind.STATE, name, slot): by_variable[parameter.name]
        for slot, by_variable in optimizer._accumulators.items()
        for name, parameter in named.items()
        if parameter.name in by_variable
    }


def state(optimizer: Any, named: Parameters) -> Tensors:
    return {key: array(tensor) for key, tensor in accumulators(optimizer, named).items()}
