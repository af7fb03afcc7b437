"""What the proofs of the device's kernels share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import paddle

HALVES = {"float16": 2.0**-11, "bfloat16": 2.0**-8}
"""The largest relative error of rounding to each."""


def values(*shape: int, seed: int = 0) -> Any:
    """Sixteenths, which every floating type holds exactly."""
    return np.random.default_rng([seed, *shape]).integers(-32, 32, shape) / 16


def on_cpu(compute: Callable[..., Any], *arguments: Any) -> Any:
    device = paddle.get_device()
    paddle.set_device("cpu")
    try:
        return compute(*arguments)
    finally:
        paddle.set_device(device)


def differentiated(operation: Callable[..., paddle.Tensor], shapes: list[tuple[int, ...]], dtype: str) -> list[Any]:
    """The result for inputs of these shapes, and then the gradient of each."""
    inputs = [paddle.to_tensor(values(*shape, seed=n)).astype(dtype) for n, shape in enumerate(shapes)]
    for each in inputs:
        each.stop_gradient = False
    result = operation(*inputs)
    result.backward(paddle.to_tensor(values(*result.shape)).astype(dtype))
    return [result, *(each.grad for each in inputs)]
