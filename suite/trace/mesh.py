"""How ranks are arranged: a grid with named axes."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

DATA_AXES = "dp", "sharding", "ep"
"""Ranks along these read different samples. Along `ep` they also hold different experts."""
MODEL_AXES = "mp", "pp"
"""Ranks along these read the same samples, and hold different parts of the model."""


@dataclass(frozen=True)
class Mesh:
    axes: dict[str, int] = field(default_factory=dict)
    """How many ranks lie along each axis. One that is left out has one."""

    def __getitem__(self, axis: str) -> int:
        return self.axes.get(axis, 1)

    @property
    def size(self) -> int:
        return math.prod(self.axes.values())

    @property
    def shards(self) -> int:
        """How many shares the global batch is cut into."""
        return math.prod(self[axis] for axis in DATA_AXES)

    @property
    def splits_model(self) -> bool:
        return self.size > self.shards


@dataclass(frozen=True)
class Position:
    """Where one rank stands in the mesh."""

    shard: int = 0
    """Its share of the global batch."""
    coordinates: dict[str, int] = field(default_factory=dict)
    """Along each axis that has more than one rank."""

    def __getitem__(self, axis: str) -> int:
        return self.coordinates.get(axis, 0)
