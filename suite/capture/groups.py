"""Where this rank stands, as the process groups that the program has set up tell it."""

from __future__ import annotations

from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist
from paddle.distributed import fleet

from suite.trace.mesh import Mesh, Position
from suite.trace.placements import Placements, Shard

FLEET_AXES = {"data": "dp", "sharding": "sharding", "sep": "sep", "model": "mp", "pipe": "pp"}
_arranged: dict[str, tuple[int, int]] = {}


def arrange(axes: dict[str, tuple[int, int]]) -> None:
    """For a program whose groups do not tell: this rank's index along each axis, and the axis's length."""
    _arranged.update(axes)


def _topology() -> Any:
    groups: Any = getattr(fleet.fleet, "_hcg", None)
    topology = groups.topology() if hasattr(groups, "topology") else None  # static fleet has none
    return topology if topology and topology.world_size() == dist.get_world_size() else None


def _process_mesh() -> Any:
    """The one that a program with distributed tensors has set, if its axes have the names that Paddle asks for."""
    found = getattr(fleet.auto, "get_mesh", lambda: None)()
    if found is None or len(found.process_ids) != dist.get_world_size():
        return None
    return found if set(found.dim_names) <= set(FLEET_AXES.values()) else None


def mesh() -> Mesh:
    """Without a process mesh or fleet's groups, every rank is data-parallel."""
    if _arranged:
        degrees = {axis: length for axis, (_, length) in _arranged.items()}
    elif (grid := _process_mesh()) is not None:
        degrees = dict(zip(grid.dim_names, grid.shape, strict=True))
    elif topology := _topology():
        degrees = {FLEET_AXES.get(name, name): topology.get_dim(name) for name in topology.get_hybrid_group_names()}
    else:
        degrees = {"dp": dist.get_world_size()}
    return Mesh({axis: degree for axis, degree in degrees.items() if degree > 1})


def position() -> Position:
    topology, degrees = _topology(), mesh()
    along = topology.get_coord(dist.get_rank())._asdict() if topology else {"data": dist.get_rank()}
    if _arranged:
        along = {axis: index for axis, (index, _) in _arranged.items()}
    elif (grid := _process_mesh()) is not None:
        along = _coordinates(grid)
    named = {FLEET_AXES.get(name, name): index for name, index in along.items()}
    shard = named.get("dp", 0) * degrees["sharding"] + named.get("sharding", 0)
    return Position(shard, {axis: index for axis, index in named.items() if degrees[axis] > 1})


def _coordinates(grid: Any) -> dict[str, int]:
    found = np.unravel_index(grid.process_ids.index(dist.get_rank()), grid.shape)
    return dict(zip(grid.dim_names, map(int, found), strict=True))


def local(tensor: paddle.Tensor) -> tuple[paddle.Tensor, Placements]:
    """This rank's part of a distributed tensor. Partial sums are added up first, so every rank must ask together."""
    grid = tensor.process_mesh
    if any(each.is_partial() for each in tensor.placements):
        summed = [dist.Replicate() if each.is_partial() else each for each in tensor.placements]
        with paddle.no_grad():
            tensor = dist.reshard(tensor.detach(), grid, summed)
    dims = {along: each.get_dim() for along, each in enumerate(tensor.placements) if each.is_shard()}
    return tensor._local_value(), cuts(grid, tensor.shape, dims)


def cuts(grid: Any, whole: list[int], dims: dict[int, int]) -> Placements:
    """This rank's part of a tensor, where `dims` gives the dimension that each axis of the mesh cuts, if any."""
    shape, found = list(whole), []
    for along, ((axis, number), parts) in enumerate(zip(_coordinates(grid).items(), grid.shape, strict=True)):
        if along in dims and parts > 1:
            dim = dims[along] - len(shape)
            size, length = shape[dim], -(-shape[dim] // parts)  # the last part may be shorter
            found.append(Shard(axis, dim, min(number * length, size), min((number + 1) * length, size), size))
            shape[dim] = found[-1].stop - found[-1].start
    return tuple(found)


def placements(parameter: paddle.Tensor) -> Placements:
    """Of a weight that tensor parallelism has cut. Fleet's layers say along which dimension."""
    if not getattr(parameter, "is_distributed", False) or (parts := mesh()["mp"]) == 1:
        return ()
    shape = parameter.shape
    dim = getattr(parameter, "split_axis", -1) % len(shape) - len(shape)
    return (Shard.even("mp", dim, shape[dim], position()["mp"], parts),)
