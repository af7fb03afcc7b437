"""The auto-parallel Engine, distributed tensors and distributed checkpoints, off CUDA."""

from __future__ import annotations

from typing import Any

import paddle
from paddle.distributed.auto_parallel.static import dist_loader, process_group
from paddle.distributed.fleet import auto

from suite.patches import Patches
from suite.shims.static_gloo import gloo_context, operators


def gloo_groups(patches: Patches) -> None:
    """The Engine knows only NCCL-like communicators."""

    def instantiate(group: Any) -> None:
        rank = paddle.distributed.get_rank()
        if not group._is_instantiate and group.nranks > 1 and rank in group.ranks:
            gloo_context(group.id, group.local_rank(rank), group.nranks)
        group._is_instantiate = True

    patches.set(process_group.ProcessGroup, "instantiate", instantiate)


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
        self.iterable_batches = None
        if isinstance(dataset, paddle.io.IterableDataset):
            kept = "feed_list", "places", "return_list", "batch_size", "drop_last", "collate_fn"
            self._dataloader = paddle.io.DataLoader(dataset, **{name: options[name] for name in kept})
            self.iterable_batches = dataset.samples // options["batch_size"]
        else:
            construct(self, dataset, **options)

    patches.set(loader, "__init__", __init__)
    patches.set(
        loader, "__len__", lambda self: length(self) if self.iterable_batches is None else self.iterable_batches
    )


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
