"""What every kind of real data offers."""

from __future__ import annotations

from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from suite.errors import UnsupportedError
from suite.schema.messages import Items


class Source(Protocol):
    digest: str
    """Of the content, for a baseline to match on."""

    def draw(self, count: int, shape: tuple[int, ...], rng: np.random.Generator, test: bool) -> Items:
        """Up to `count` samples for a model whose input has this shape."""


def items(rows: NDArray[Any], labels: Any) -> Items:
    return Items(rows.shape[1:], rows.astype(np.uint8).tobytes(), tuple(int(label) for label in labels))


def picture_shape(shape: tuple[int, ...]) -> tuple[int, int, int]:
    """Channels, height and width. A flat input of a square's size takes a grey square."""
    side = round(shape[0] ** 0.5) if len(shape) == 1 else 0
    if side and side * side == shape[0]:
        return 1, side, side
    if len(shape) == 3 and shape[0] in (1, 3):
        return shape[0], shape[1], shape[2]
    raise UnsupportedError(f"Pictures do not fit a model whose input has shape {list(shape)}.")
