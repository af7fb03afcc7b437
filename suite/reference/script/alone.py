"""Gives Paddle's parallel interfaces their meaning on one rank: whatever degree a script asks for is taken as 1."""

from __future__ import annotations

import inspect
from typing import Any

import numpy as np
import paddle.distributed as dist
from paddle import nn
from paddle.distributed import fleet
from paddle.distributed.fleet.layers.mpu import random as parallel_random

from suite.capture import collectives
from suite.patches import Function, Patches


def install(patches: Patches) -> None:
    patches.set(nn.SyncBatchNorm, "forward", collectives.norm_alone)

    @patches.around(fleet, "init")
    def _(init: Function, /, *arguments: Any, **options: Any) -> Any:
        strategy = inspect.signature(init).bind(*arguments, **options).arguments.get("strategy")
        asked = strategy.hybrid_configs if strategy else {}
        if strategy:
            strategy.hybrid_configs = {name: 1 for name in asked if name.endswith("_degree")}
        result = init(*arguments, **options)
        if asked.get("mp_degree", 1) > 1:  # as fleet does on the ranks, whose dropout may ask for that generator
            parallel_random.model_parallel_random_seed(max(strategy.tensor_parallel_configs["tensor_init_seed"], 0))  # type: ignore[union-attr]
        return result

    @patches.around(fleet, "distributed_model")
    def _(wrap: Function, /, model: nn.Layer) -> nn.Layer:
        """On one rank, Paddle 3.3.1 asserts that the model is a pipeline. Earlier releases return any as it is."""
        return wrap(model) if isinstance(model, fleet.meta_parallel.PipelineLayer) else model

    @patches.around(fleet.meta_parallel.PipelineLayer, "__init__")
    def _(construct: Function, /, *arguments: Any, **options: Any) -> None:
        given = inspect.signature(construct).bind(*arguments, **options).arguments
        construct(**given | {"num_stages": 1, "num_virtual_pipeline_stages": None})

    @patches.around(dist.ProcessMesh, "__init__")
    def _(construct: Function, /, grid: Any, mesh: Any = None, *rest: Any, **options: Any) -> None:
        construct(grid, None if mesh is None else np.zeros([1] * np.ndim(mesh), int), *rest, **options)

    @patches.around(dist, "new_group")
    def _(make: Function, /, *arguments: Any, **options: Any) -> Any:
        group = make([0])
        return type(group)(0, group.id, [0])  # Paddle takes no rank to be a member of a group of one

    for module in dist.sharding, dist.sharding.group_sharded:
        patches.set(module, "group_sharded_parallel", _unsharded)
        patches.set(module, "save_group_sharded_model", _nothing)


def _nothing(*arguments: Any, **options: Any) -> None:
    pass


def _unsharded(model: nn.Layer, optimizer: Any, level: str, scaler: Any = None, *rest: Any, **options: Any) -> Any:
    model.get_all_parameters = _nothing
    return model, optimizer, scaler
