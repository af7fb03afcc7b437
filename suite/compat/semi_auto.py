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
