"""Where this rank stands, as the process groups that the program has set up tell it."""

from __future__ import annotations

from typing import Any

import paddle
import paddle.distributed as dist
from paddle.distributed import fleet

from suite.trace.mesh import Mesh, Position
from suite.trace.placements import Placements, Shard

FLEET_AXES = {"data": "dp", "sharding": "sharding", "sep": "sep", "model": "mp", "pipe": "pp"}


def _topology() -> Any:
    groups = getattr(fleet.fleet, "_hcg", None)
    topology = groups.topology() if groups else None
    return topology if topology and topology.world_size() == dist.get_world_size() else None


def mesh() -> Mesh:
    """Without fleet's groups, every rank is data-parallel."""
    if topology := _topology():
        degrees = {FLEET_AXES.get(name, name): topology.get_dim(name) for name in topology.get_hybrid_group_names()}
    else:
        degrees = {"dp": dist.get_world_size()}
    return Mesh({axis: degree for axis, degree in degrees.items() if degree > 1})


def position() -> Position:
    topology, degrees = _topology(), mesh()
    along = topology.get_coord(dist.get_rank())._asdict() if topology else {"data": dist.get_rank()}
    named = {FLEET_AXES.get(name, name): index for name, index in along.items()}
    shard = named["dp"] * degrees["sharding"] + named.get("sharding", 0)
    return Position(shard, {axis: index for axis, index in named.items() if degrees[axis] > 1})


def placements(parameter: paddle.Tensor) -> Placements:
    """Of a weight that tensor parallelism has cut. Fleet's layers say along which dimension."""
    if not getattr(parameter, "is_distributed", False) or (parts := mesh()["mp"]) == 1:
        return ()
    shape = parameter.shape
    dim = getattr(parameter, "split_axis", -1) % len(shape) - len(shape)
    return (Shard.even("mp", dim, shape[dim], position()["mp"], parts),)
