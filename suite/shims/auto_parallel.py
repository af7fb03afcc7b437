"""The auto-parallel Engine, distributed tensors and distributed checkpoints, off CUDA."""

from __future__ import annotations

from typing import Any

import numpy as np
import paddle
from paddle.distributed.auto_parallel.static import dist_loader, process_group
from paddle.distributed.auto_parallel.static import engine as engine_module
from paddle.distributed.auto_parallel.static.cluster import Cluster
from paddle.distributed.fleet import auto

from suite.errors import UnsupportedError
from suite.patches import Patches
from suite.shims.static_gloo import gloo_context, operators


def gloo_groups(patches: Patches) -> None:
    """The Engine knows only NCCL-like communicators, and asks CUDA to describe the cluster."""

    def instantiate(group: Any) -> None:
        rank = paddle.distributed.get_rank()
        if not group._is_instantiate and group.nranks > 1 and rank in group.ranks:
            gloo_context(group.id, group.local_rank(rank), group.nranks)
        group._is_instantiate = True

    def describe(*given: Any) -> Cluster:
        cluster = Cluster()
        cluster.gen_default_config_cluster(node_count=1, device_count=paddle.distributed.get_world_size())
        return cluster

    patches.set(process_group.ProcessGroup, "instantiate", instantiate)

    @patches.around(auto.Engine, "_initialize")
    def _(initialise: Any, /, *arguments: Any, **options: Any) -> None:
        with Patches("engine_gloo") as meanwhile:  # it waits for a device to take an eager model's weights
            meanwhile.set(paddle.device, "synchronize", lambda: None)
            initialise(*arguments, **options)

    def dense(make_dense: Any, /, program: Any) -> None:
        make_dense(program)
        _sum_for_average(program)

    if hasattr(paddle.base.libpaddle.pir, "apply_dist2dense_pass"):
        patches.around(paddle.base.libpaddle.pir, "apply_dist2dense_pass")(dense)

    patches.set(engine_module, "get_default_cluster", describe)


def _sum_for_average(program: Any) -> None:
    """Gloo has no average, with which the ranks' parts of a mean are joined."""
    ways = paddle.distributed.ReduceOp
    for op in program.global_block().ops:
        if op.name() in ("pd_op.all_reduce", "pd_op.all_reduce_") and op.int_attr("reduce_type") == ways.AVG:
            op.set_int_attr("reduce_type", ways.SUM)
            with paddle.static.program_guard(program):
                paddle.pir.set_insertion_point(op)
                share = paddle.scale(
                    op.operand_source(0), 1 / process_group.get_process_group(op.int_attr("ring_id")).nranks
                )
            op.operand(0).set_source(share)
            for added in share.get_defining_op(), share.get_defining_op().operand_source(1).get_defining_op():
                added.op_role, added.chunk_id = op.op_role, op.chunk_id


def point_to_point(patches: Patches) -> None:
    """With no CPU kernel for sending, broadcast instead, which is the same thing between two ranks."""
    partition, save = auto.Engine._parallel, auto.Engine.save
    as_partitioned = {}

    def partitioned(engine: Any, mode: str, *arguments: Any, **options: Any) -> None:
        partition(engine, mode, *arguments, **options)
        rank = engine._cur_rank
        program = engine._dist_contexts[mode].dist_main_programs[rank]
        as_partitioned[mode] = program.clone()
        for block, index, op in operators(program, "send_v2", "recv_v2"):
            if engine._nranks > 2:
                raise UnsupportedError("On CPU, the Engine's stages can talk only between two ranks.")
            sends, role = op.type == "send_v2", {"op_role": op.attr("op_role")}
            tensor = block.var(op.input("X")[0] if sends else op.output("Out")[0])
            block._remove_op(index)
            # Ring 0, not the operator's own: on CPU the first ring used serves all, and a wrong one is silent.
            attributes = {"ring_id": 0, "root": rank if sends else 1 - rank} | role
            block._insert_op(index, type="broadcast", inputs={"x": tensor}, outputs={"out": tensor}, attrs=attributes)
            if not sends:
                empty = {"shape": list(tensor.shape), "dtype": tensor.dtype, "value": 0.0} | role
                block._insert_op(index, type="fill_constant", outputs={"Out": tensor}, attrs=empty)

    def save_as_partitioned(engine: Any, path: str, training: bool = True) -> None:
        """Saving for inference finds a stage's inputs and outputs by the operators that were replaced."""
        if training or "predict" not in as_partitioned:
            save(engine, path, training)
            return
        programs, rank = engine._dist_contexts["predict"].dist_main_programs, engine._cur_rank
        running, programs[rank] = programs[rank], as_partitioned["predict"]
        save(engine, path, training)
        programs[rank] = running

    patches.set(auto.Engine, "_parallel", partitioned)
    patches.set(auto.Engine, "save", save_as_partitioned)


def iterable_datasets(patches: Patches) -> None:
    """The Engine gives every data set a batch sampler, which an iterable one refuses."""
    loader = dist_loader.DistributedDataLoader
    construct, length = loader.__init__, loader.__len__

    def __init__(self: Any, dataset: Any, **options: Any) -> None:
        if isinstance(dataset, paddle.io.IterableDataset) and options["data_parallel_world_size"][0] == 1:
            kept = "feed_list", "places", "return_list", "batch_size", "drop_last", "collate_fn"
            self._dataloader = paddle.io.DataLoader(dataset, **{name: options[name] for name in kept})
        else:
            construct(self, dataset, **options)

    def __len__(self: Any) -> int:
        """The Engine asks, and then stops where the data does."""
        return 2**31 if isinstance(self._dataloader.dataset, paddle.io.IterableDataset) else length(self)

    patches.set(loader, "__init__", __init__)
    patches.set(loader, "__len__", __len__)


def mesh_coordinates(patches: Patches) -> None:
    """`shard_dataloader` finds a rank on its mesh by `int` of an array with one dimension, which NumPy 2.4 refuses."""

    @patches.around(paddle.distributed.ProcessMesh, "get_rank_by_dim_and_process_id")
    def _(find: Any, /, grid: Any, dim: str | int | None, process_id: int) -> int:
        if dim is None or process_id not in grid.process_ids:
            return find(grid, dim, process_id)
        place = np.unravel_index(grid.process_ids.index(process_id), grid.shape)
        return int(place[dim if isinstance(dim, int) else grid.dim_names.index(dim)])


def no_barrier(patches: Patches) -> None:
    """`dist.to_static` waits at a barrier whose kernel needs NCCL. Its first collective joins the ranks anyway."""
    patches.set(paddle._legacy_C_ops, "barrier", lambda *arguments, **options: None)


def checkpoint_place(patches: Patches) -> None:
    """Loading on another layout takes any tensor on the host for offloaded, and sends it to CUDA."""

    @patches.around(paddle.distributed, "load_state_dict")
    def _(load: Any, /, *arguments: Any, **options: Any) -> Any:
        with Patches("checkpoint_place") as inner:
            inner.set(paddle.Tensor, "cuda", lambda tensor, *rest, **more: tensor)
            return load(*arguments, **options)


def reduce_scatter(patches: Patches) -> None:
    """Partial sums become shards by way of the whole sum, since the CPU's kernel for doing it at once only raises."""
    dist = paddle.distributed

    @patches.around(dist, "reshard")
    def _(reshard: Any, /, dist_tensor: paddle.Tensor, mesh: Any, placements: list[Any]) -> paddle.Tensor:
        if paddle.in_dynamic_mode() and any(each.is_partial() for each in dist_tensor.placements):
            summed = [dist.Replicate() if each.is_partial() else each for each in dist_tensor.placements]
            dist_tensor = reshard(dist_tensor, dist_tensor.process_mesh, summed)
        return reshard(dist_tensor, mesh, placements)
