"""Makes a launch round differently, so that it shows how far rounding alone moves a long run, or a script's tensors."""

from __future__ import annotations

import random
from typing import Any

import paddle

from suite.capture import layers
from suite.patches import Function, Patches
from suite.trace.arrays import Array
from suite.trace.formats import EPSILON

SIZE, HALF_SIZE = 1e-4, 1e-2
"""Somewhat more than rounding, so that these runs part no later than any other. It has no bias."""
ULPS = 4
"""By which `stir` moves a number: a few times what a reordered sum does. In half precision it is one."""


def install(seed: int, size: float = SIZE, half_size: float = HALF_SIZE) -> Patches:
    """Each backward pass starts from its loss times a number near one, the same on every rank."""
    patches, generator = Patches("perturbing the run"), random.Random(seed)

    def jittered(root: paddle.Tensor) -> paddle.Tensor:
        return root * (1 + (half_size if root.dtype in layers.HALF else size) * generator.uniform(-1, 1))

    for owner in paddle.Tensor, paddle.autograd:

        @patches.around(owner, "backward")
        def _(backward: Function, /, tensors: Any, *arguments: Any, **options: Any) -> Any:
            seeds = *arguments[:1], options.get("grad_tensor"), options.get("grad_tensors")
            if all(each is None for each in seeds):
                tensors = jittered(tensors) if isinstance(tensors, paddle.Tensor) else list(map(jittered, tensors))
            return backward(tensors, *arguments, **options)

    return patches


def stir() -> None:
    """Move the last bits of each loss, and of what each layer with weights of its own gives.

    The pattern follows from the values, so replicas stay equal and no random generator is touched.
    """

    @install(1, ULPS * EPSILON["fp32"], EPSILON["fp16"]).around(paddle.nn.Layer, "__call__")
    def _(call: Function, layer: paddle.nn.Layer, /, *arguments: Any, **options: Any) -> Any:
        output = call(layer, *arguments, **options)
        is_plain = isinstance(output, paddle.Tensor) and output.is_dense() and output.is_floating_point()
        if not (is_plain and layer.parameters(include_sublayers=False)):
            return output
        size = paddle.finfo(output.dtype).eps * (1 if output.dtype in layers.HALF else ULPS)
        wide = output.detach().astype("float32")
        return output + (size * wide * paddle.sin(1e4 * wide)).astype(output.dtype)


def nudged(weight: Array, name: str, seed: int) -> Array:
    """A static program's backward pass is compiled, so its weights are moved instead."""
    return (weight * (1 + SIZE * random.Random(f"{seed} {name}").uniform(-1, 1))).astype(weight.dtype)
