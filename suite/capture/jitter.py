"""Makes a launch round differently, so that it shows how far rounding alone moves a long run."""

from __future__ import annotations

import random
from typing import Any

import paddle

from suite.capture import layers
from suite.patches import Function, Patches
from suite.trace.arrays import Array

SIZE, HALF_SIZE = 1e-4, 1e-2
"""Somewhat more than rounding, so that these runs part no later than any other. It has no bias."""


def install(seed: int) -> Patches:
    """Each backward pass starts from its loss times a number near one, the same on every rank."""
    patches, generator = Patches("perturbing the run"), random.Random(seed)

    def jittered(root: paddle.Tensor) -> paddle.Tensor:
        return root * (1 + (HALF_SIZE if root.dtype in layers.HALF else SIZE) * generator.uniform(-1, 1))

    for owner in paddle.Tensor, paddle.autograd:

        @patches.around(owner, "backward")
        def _(backward: Function, /, tensors: Any, *arguments: Any, **options: Any) -> Any:
            seeds = *arguments[:1], options.get("grad_tensor"), options.get("grad_tensors")
            if all(each is None for each in seeds):
                tensors = jittered(tensors) if isinstance(tensors, paddle.Tensor) else list(map(jittered, tensors))
            return backward(tensors, *arguments, **options)

    return patches


def nudged(weight: Array, name: str, seed: int) -> Array:
    """A static program's backward pass is compiled, so its weights are moved instead."""
    return (weight * (1 + SIZE * random.Random(f"{seed} {name}").uniform(-1, 1))).astype(weight.dtype)
