"""A token on the edge between two experts may rightly go to either, and all that follows differs with the choice."""

from __future__ import annotations

from typing import Any

import numpy as np
import paddle

from suite.capture import layers
from suite.trace.arrays import Array
from suite.trace.formats import EPSILON

TIED_ULPS = {"fp64": 100, "fp32": 100, "fp16": 4, "bf16": 4}
"""Scores are tied within this many epsilons of a token's largest: what the layers before the router may have left."""
PRECISIONS = {"float64": "fp64", "float16": "fp16", "bfloat16": "bf16"}


def _margin(scores: paddle.Tensor) -> float:
    tracer = paddle.base.framework._dygraph_tracer()
    mixed = tracer._amp_level != paddle.base.core.AmpLevel.O0
    precision = PRECISIONS.get(tracer._amp_dtype if mixed else str(scores.dtype).rpartition(".")[2], "fp32")
    return TIED_ULPS[precision] * EPSILON[precision]


def settled(scores: paddle.Tensor, axis: int, best: Any, theirs: Array) -> Any:
    """What `topk` gave, with the ranks' choices for each token that they are as good for, to within rounding."""
    own, values = best[1].numpy(), layers.array(scores)
    if np.array_equal(own, theirs) or theirs.min() < 0 or theirs.max() >= values.shape[axis]:
        return best
    gaps = np.abs(np.take_along_axis(values, theirs, axis) - np.take_along_axis(values, own, axis))
    largest = np.abs(layers.array(best[0])).max(axis, keepdims=True)
    distinct = np.diff(np.sort(theirs, axis), axis=axis).all(axis, keepdims=True)
    tied = (gaps <= _margin(scores) * largest).all(axis, keepdims=True) & distinct
    choices = paddle.to_tensor(np.where(tied, theirs, own))
    return paddle.take_along_axis(scores, choices, axis).astype(best[0].dtype), choices
