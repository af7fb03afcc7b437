"""The layout on which `verify.resume_world_size` resumes a case."""

from __future__ import annotations

from dataclasses import replace

from suite.errors import UsageError
from suite.schema.case import Case, Component
from suite.trace.mesh import DATA_AXES, MODEL_AXES, Mesh

SINGLE = Component("single", "suite.programs.strategies.data_parallel.Single", {})


def resized(case: Case) -> Case:
    """One axis grows or shrinks: a data-parallel one if that can give the size, and else `mp` or `pp`."""
    size, mesh = case.verify.resume_world_size or case.world_size, case.mesh
    if size == 1:
        return replace(case, world_size=1, mesh=Mesh(), strategy=SINGLE, micro_batches=1)
    if mesh.size == 1:
        spread = Component("data_parallel", "suite.programs.strategies.data_parallel.DataParallel", {})
        return replace(case, world_size=size, mesh=Mesh({"dp": size}), strategy=spread)
    for axis in (*DATA_AXES, *MODEL_AXES):
        if mesh[axis] > 1 and size % (others := mesh.size // mesh[axis]) == 0:
            return replace(case, world_size=size, mesh=Mesh(mesh.axes | {axis: size // others}))
    degrees = ", ".join(f"{axis}={degree}" for axis, degree in mesh.axes.items() if degree > 1)
    raise UsageError(f"verify.resume_world_size={size} cannot be reached by changing one of {degrees}.")
