"""Fused attention over [batch, position, head, width]: what a call of it drops, and the same result by plain operators.

The formula stands in wherever the kernel cannot serve: on the CPU, in a wider type, and with another call's dropout.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle.base import core

from suite.devices import generator
from suite.patches import Function, Patches

EFFICIENT = "memory_efficient_attention"
ARGUMENTS = {
    "flash_attn": "query key value seed bias rate causal softmax testing generator",
    "flashmask_attention": "query key value bounds seed rate causal softmax testing generator",
    EFFICIENT: "query key value bias starts key_starts diagonal lengths longest longest_keys causal rate scale testing",
}
Mask = NDArray[np.bool_]
"""By sample, head, query and key."""


@dataclass(frozen=True)
class Attention:
    """One call of a kernel."""

    name: str
    kernel: Function
    given: dict[str, Any]

    @property
    def rate(self) -> float:
        return 0.0 if self.given["testing"] else self.given["rate"]

    @property
    def shape(self) -> tuple[int, ...]:
        """That of its mask."""
        samples, queries, heads, _ = self.given["query"].shape
        return samples, heads, queries, self.given["key"].shape[1]

    @property
    def is_plain(self) -> bool:
        """Whether the formula covers it."""
        query = self.given["query"]
        return isinstance(query, paddle.Tensor) and not query.is_dist() and self.given.get("starts") is None

    def run(self, **instead: Any) -> Any:
        return self.kernel(*(self.given | instead).values())

    def kept(self) -> Mask:
        """The weights that this call's dropout will keep. The generator stays where it is.

        With equal scores, and values that each mark one key, the output shows the mask for as many keys as it is wide.
        """
        value, keys, parts = self.given["value"], self.shape[3], []
        level = {name: paddle.zeros_like(x) for name in ("query", "bias") if (x := self.given.get(name)) is not None}
        for start in range(0, keys, width := value.shape[3]):
            marks = np.broadcast_to(np.eye(keys, width, -start, np.float32)[:, None], value.shape)
            with generator.kept(), paddle.no_grad():
                output = self.run(**level, value=paddle.to_tensor(marks.copy()).astype(value.dtype))[0]
            parts.append(output.astype("float32").numpy().swapaxes(1, 2) != 0)
        return np.concatenate(parts, -1)[..., :keys]

    def cast(self, dtype: Any) -> Attention:
        floats = (name for name in ("query", "key", "value", "bias") if self.given.get(name) is not None)
        return replace(self, given=self.given | {name: self.given[name].astype(dtype) for name in floats})

    def by_formula(self, kept: Mask | None) -> tuple[paddle.Tensor, paddle.Tensor]:
        """The output, and each row's log-sum-exp. Both are computed in float32 at least."""
        dtype, heads = self.given["query"].dtype, self.shape[1]
        with paddle.amp.auto_cast(enable=False):
            wide = self.cast(dtype if dtype == paddle.float64 else paddle.float32).given
            q, k, v = (wide[name].transpose([0, 2, 1, 3]) for name in ("query", "key", "value"))
            k, v = (each.repeat_interleave(heads // each.shape[1], 1) for each in (k, v))
            scale = wide["scale"] if wide.get("scale", -1) >= 0 else q.shape[-1] ** -0.5
            scores = paddle.matmul(q, k, transpose_y=True) * paddle.to_tensor(np.array(scale)).astype(q.dtype)
            scores = scores if wide.get("bias") is None else scores + wide["bias"]
            seen = paddle.to_tensor(~self._hidden() & (scores.numpy() > -np.inf))
            scores = paddle.where(seen, scores, paddle.full_like(scores, float(np.finfo(np.float32).min)))
            weights = paddle.nn.functional.softmax(scores) * seen.astype(q.dtype)  # a row may see no key
            if kept is not None:
                weights = weights * paddle.to_tensor(kept / (1 - self.rate or 1)).astype(q.dtype)
            return paddle.matmul(weights, v).transpose([0, 2, 1, 3]).astype(dtype), scores.detach().logsumexp(-1)

    def _hidden(self) -> Mask:
        _, heads, queries, keys = self.shape
        query, causal = np.arange(queries)[:, None], bool(self.given["causal"])
        diagonal = 0 if self.name == EFFICIENT else keys - queries
        hidden = causal & (query + diagonal < np.arange(keys))
        if (given := self.given.get("bounds")) is None:
            return hidden
        # Each key lists the ranges of queries that do not see it.
        bounds: list[Any] = list(np.moveaxis(given.numpy().repeat(heads // given.shape[1], 1)[:, :, None], -1, 0))
        if len(bounds) == (1 if causal else 2):  # the ranges reach the edges
            bounds[1:1] = [queries] if causal else [queries, 0]
        ranges = [(start <= query) & (query < end) for start, end in zip(bounds[::2], bounds[1::2], strict=True)]
        return np.any(ranges, axis=0) | hidden


def tap(patches: Patches, instead: Callable[[Attention], Any]) -> None:
    def called(name: str, kernel: Function, /, *arguments: Any) -> Any:
        return instead(Attention(name, kernel, dict(zip(ARGUMENTS[name].split(), arguments, strict=True))))

    for name in filter(vars(paddle._C_ops).__contains__, ARGUMENTS):
        patches.around(paddle._C_ops, name)(functools.partial(called, name))


def supply(patches: Patches, in_float32: bool = False) -> None:
    """Where there is no kernel: on the CPU and in float64. On a GPU, flash attention has no float32 either."""

    def instead(call: Attention) -> Any:
        query = call.given["query"]
        lacking = (paddle.float64, paddle.float32) if in_float32 and call.name != EFFICIENT else (paddle.float64,)
        if not (call.is_plain and (query.place.is_cpu_place() or query.dtype in lacking)):
            return call.run()
        output, sums = call.by_formula(_drawn(call) if call.rate else None)
        return (output, sums, None) if call.name == EFFICIENT else (output, None, sums, None)

    tap(patches, instead)


def _drawn(call: Attention) -> Mask:
    """What the kernel draws in a type that it has, so that a wider pass differs from the run only in rounding."""
    if call.given["query"].place.is_cpu_place():  # past the taps on `_C_ops`, to which this is one draw, not two
        drawn = core.eager.ops.dropout(paddle.ones(call.shape), None, call.rate, False, "upscale_in_train", 0, False)
        return (drawn[0] if isinstance(drawn, tuple | list) else drawn).numpy() != 0
    with paddle.no_grad():
        narrow = call.cast(paddle.float32 if call.name == EFFICIENT else paddle.float16)
        kept = narrow.kept()
        narrow.run()  # moves the generator on
    return kept
