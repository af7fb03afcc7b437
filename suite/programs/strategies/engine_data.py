"""Batches as the auto-parallel Engine takes them: flat lists of arrays, the inputs before the labels."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import paddle

from suite.programs.strategies.static import feed
from suite.trace import nests
from suite.workloads.base import Batch

BatchAt = Callable[[int], Batch]


class Stream(paddle.io.IterableDataset):
    def __init__(self, batch_at: BatchAt, steps: range, batch_size: int) -> None:
        self._batch_at, self._steps, self.samples = batch_at, steps, len(steps) * batch_size

    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        for batch in map(self._batch_at, self._steps):
            yield from zip(*feed(batch).values(), strict=True)


class Indexed(paddle.io.Dataset):
    """Whole batches, or with `size` their samples one by one."""

    def __init__(self, batch_at: BatchAt, steps: range, size: int | None = None) -> None:
        self._batch_at, self._steps, self._size = batch_at, steps, size

    def __len__(self) -> int:
        return len(self._steps) * (self._size or 1)

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        number, row = divmod(index, self._size or 1)
        return tuple(
            array[row] if self._size else array for array in feed(self._batch_at(self._steps[number])).values()
        )


class Positional(paddle.nn.Layer):
    """A network that takes the leaves of its inputs in order."""

    def __init__(self, network: paddle.nn.Layer, example: Batch) -> None:
        super().__init__()
        self.network, self._example = network, example

    def forward(self, *leaves: Any) -> Any:
        return nests.call(self.network, nests.refilled(self._example.inputs, leaves))
