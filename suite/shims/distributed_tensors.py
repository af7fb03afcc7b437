"""Distributed tensors and distributed checkpoints, off CUDA."""

from __future__ import annotations

from typing import Any

import paddle

from suite.patches import Patches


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
