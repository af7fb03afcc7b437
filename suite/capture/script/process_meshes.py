"""How a script's distributed tensors arrange its ranks. The names of its mesh's axes say nothing of that.

Every rank sees whole tensors, and so reads the whole batch, except along the axes on which the script puts a batch
together from each rank's own part.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist

from suite.capture import groups
from suite.capture.layers import Parameters
from suite.patches import Function, Patches


class ProcessMeshes:
    def __init__(self) -> None:
        self.in_use = False
        self._batches: Any = None
        """The mesh over which batches are put together."""
        self._reading: list[int] = []

    def install(self, patches: Patches) -> None:
        if not hasattr(paddle.base.core, "dtensor_from_local"):
            return

        @patches.around(paddle.base.core, "dtensor_from_local")
        def _(join: Function, /, part: paddle.Tensor, mesh: Any, placements: list[Any]) -> paddle.Tensor:
            if not self.in_use and not self._reading and part.stop_gradient and dist.get_rank() in mesh.process_ids:
                self._batches, self._reading = mesh, [axis for axis, each in enumerate(placements) if each.is_shard(0)]
            return join(part, mesh, placements)

    def settle(self, tensors: Parameters) -> None:
        """At the first backward pass, by when Paddle has distributed every weight that met a distributed input."""
        self.in_use = self.in_use or any(each.is_dist() for each in tensors.values())
        if not self.in_use:
            return
        shards, shard, rest = 1, 0, dist.get_rank()
        if self._reading:
            shape = self._batches.shape
            place = np.unravel_index(self._batches.process_ids.index(dist.get_rank()), shape)
            others = [axis for axis in range(len(shape)) if axis not in self._reading]
            shard, rest = (_flat([(place[axis], shape[axis]) for axis in axes]) for axes in (self._reading, others))
            shards = math.prod(shape[axis] for axis in self._reading)
        groups.arrange({"dp": (shard, shards), "mp": (rest, dist.get_world_size() // shards)})


def _flat(along: list[tuple[Any, int]]) -> int:
    return int(np.ravel_multi_index(*zip(*along, strict=True))) if along else 0
