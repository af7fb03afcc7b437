"""How the Engine, which `dist.to_static` uses too, has arranged the ranks and cut up the weights."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import paddle.distributed as dist
from paddle.distributed.fleet import auto

from suite.capture import groups
from suite.capture.static import pir
from suite.patches import Function, Patches
from suite.trace.arrays import Tensors
from suite.trace.placements import Placements
from suite.trace.steps import Local


class Partition:
    """Without an Engine, every rank is data-parallel."""

    def __init__(self) -> None:
        self.axes: dict[str, tuple[int, int]] = {}
        self.placements: dict[str, Placements] = {}

    def install(self, patches: Patches) -> None:
        @patches.around(auto.Engine, "_initialize")
        def _(initialise: Function, /, engine: Any, mode: str, *rest: Any, **options: Any) -> None:
            if mode == "train":
                self._read(list(_annotated(engine)))
            initialise(engine, mode, *rest, **options)

    def placed(self, tensors: Tensors) -> Local:
        """What has its weight's shape lies as that does."""
        local, shapes = Local(), {key.name: array.shape for key, array in tensors.items() if not key.slot}
        for key, array in tensors.items():
            alike = array.shape == shapes[key.name] and "pow" not in key.slot
            local.add(key, array, self.placements.get(key.name, ()) if alike else ())
        return local

    def _read(self, tensors: list[tuple[Any, Any, bool]]) -> None:
        rank, size = dist.get_rank(), dist.get_world_size()
        meshes = {tuple(how.process_mesh.process_ids): how.process_mesh for _, how, fed in tensors if not fed}
        stages = sorted(ranks for ranks in meshes if not any(set(other) < set(ranks) for other in meshes))
        stage = next((number for number, ranks in enumerate(stages) if rank in ranks), None)
        if stage is None:
            return
        shape = meshes[stages[stage]].shape
        place = list(map(int, np.unravel_index(stages[stage].index(rank), shape)))
        axis = max((how.dims_mapping[0] for _, how, fed in tensors if fed and how.dims_mapping), default=-1)
        shard, shards = (place[axis], shape[axis]) if 0 <= axis < len(shape) else (0, 1)
        rest = 0
        for along, (number, length) in enumerate(zip(place, shape, strict=True)):
            rest = rest if along == axis else rest * length + number
        self.axes = {"dp": (shard, shards), "pp": (stage, len(stages)), "mp": (rest, size // shards // len(stages))}
        for tensor, how, fed in tensors:
            if not fed and rank in how.process_mesh.process_ids:
                dims = {along: dim for dim, along in enumerate(how.dims_mapping)}
                self.placements[tensor.name] = groups.cuts(how.process_mesh, tensor.shape, dims)


def _annotated(engine: Any) -> Iterator[tuple[Any, Any, bool]]:
    """The whole model's weights and inputs, each with how it is distributed, and whether it is fed."""
    if getattr(engine, "_in_pir_mode", False):
        for programs, kind in (engine._fwd_main_progs, "parameter"), (engine._pir_dist_main_progs, "data"):
            for value in (op.result(0) for op in programs["train"].global_block().ops if pir.kind(op) == kind):
                if (kind == "parameter" or not value.persistable) and (how := value.dist_attr()):
                    yield value, how, kind == "data"
    else:
        context = engine._dist_contexts["train"]
        for each in context.serial_main_program.list_vars():
            if (each.is_parameter or each.is_data) and (how := context.get_tensor_dist_attr_for_program(each)):
                yield each, how, each.is_data
