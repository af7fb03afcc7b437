"""The random numbers that a rank drew in a step."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from suite.trace.arrays import Array

OUTSIDE = -1
"""The chunk of a draw that was made outside any pipeline's forward pass."""


@dataclass(frozen=True)
class Draw:
    kernel: str
    shape: tuple[int, ...]
    dtype: str
    """NumPy's name for it. `bool` is a mask, packed eight to a byte, and `state` is that of the generator."""
    content: bytes
    micro_batch: int = 0
    chunk: int = OUTSIDE
    cut: int | None = None
    """The axis of which the rank has a slice, where its program has said so."""

    @classmethod
    def of(cls, kernel: str, values: Array, micro_batch: int = 0, chunk: int = OUTSIDE) -> Draw:
        content = np.packbits(values) if values.dtype == bool else values
        return cls(kernel, values.shape, values.dtype.name, content.tobytes(), micro_batch, chunk)

    def values(self) -> Array:
        if self.dtype != "bool":
            return np.frombuffer(self.content, self.dtype).reshape(self.shape)
        bits = np.unpackbits(np.frombuffer(self.content, np.uint8), count=math.prod(self.shape))
        return bits.astype(bool).reshape(self.shape)
