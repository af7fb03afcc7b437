"""What a copy that takes all shards' batches at once must do to stay the ranks' equal."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import paddle
from paddle import nn

from suite.capture.script.observations import arrays, output_hook
from suite.devices import running_variance
from suite.patches import Patches
from suite.trace.arrays import Array, distance, norm

SAME_OUTPUT = 1e-3
"""Padding that a model does not mask moves its output far more. This judges nothing else."""


class GlobalBatch:
    def __init__(self) -> None:
        self.sizes: list[int] = []
        """How many samples each shard gave to the latest batch."""
        self.repadded = False
        """That batch was collated anew, and has other shapes than some shard's."""
        self.synchronised: set[int] = set()
        """The ids of the tensors whose norm is synchronised on the ranks, though alone it may be a plain one."""
        self.of_first_shard: set[int] = set()
        """The ids of the other norms' statistics. Each rank has its own, and these follow the first shard's."""
        self.doubt = ""
        """Why the step, so far, may rightly differ from the ranks'."""

    def install(self, patches: Patches) -> None:
        for kind in nn.layer.norm._BatchNormBase, nn.BatchNorm:
            patches.around(kind, "forward")(self._by_shard)
        running_variance.follow(patches, lambda variance: False if id(variance) in self.synchronised else None)

    def _by_shard(self, forward: Any, layer: nn.Layer, input: paddle.Tensor) -> paddle.Tensor:
        """A batch norm that is not synchronised sees one shard at a time, as on the ranks."""
        if len(self.sizes) < 2 or not all(self.sizes) or not layer.training or id(layer._mean) in self.synchronised:
            return forward(layer, input)
        rows, odd = divmod(input.shape[0], sum(self.sizes))
        if odd:
            self.doubt = "a batch norm that is not synchronised takes rows that cannot be told apart by shard"
            return forward(layer, input)
        first, *others = input.split([rows * size for size in self.sizes])
        self.of_first_shard |= {id(layer._mean), id(layer._variance)}
        outputs = [forward(layer, first)]
        with Patches("a global batch") as patches:
            patches.set(layer, "_momentum", 1.0)
            return paddle.concat(outputs + [forward(layer, part) for part in others])

    @contextlib.contextmanager
    def forward(self, layer: nn.Layer, firsts: list[Array | None]) -> Iterator[None]:
        """`firsts` is what each shard's model gave for its first sample."""

        def look(output: Any) -> None:
            whole = next(arrays(output), np.zeros(0))
            for start, first in zip(itertools.accumulate([0, *self.sizes]), firsts, strict=False):
                if first is not None and whole.shape[:1] == (sum(self.sizes),) and whole.ndim == first.ndim + 1:
                    overlap = whole[start][tuple(map(slice, first.shape))]
                    if distance(overlap, first) > SAME_OUTPUT * norm(first):
                        self.doubt = "the model's output depends on padding, of which the global batch has more"

        with output_hook(layer, look) if self.repadded else contextlib.nullcontext():
            yield
        self.repadded = False
