"""Shims for Paddle's Python, whatever the device: mixed precision, sharding, tied weights and `MoELayer`."""

from __future__ import annotations

from typing import Any

import numpy as np
import paddle
from paddle.distributed.fleet import meta_parallel
from paddle.distributed.fleet.meta_parallel.sharding.group_sharded_stage2 import GroupShardedStage2
from paddle.distributed.fleet.meta_parallel.sharding.group_sharded_stage3 import GroupShardedStage3
from paddle.incubate.distributed.models.moe import moe_layer, utils

from suite.patches import Function, Patches


def scaler_overflow(patches: Patches) -> None:
    """At an overflow the scaler prints `float(scale)`, which NumPy 2.4 refuses: the scale has one dimension."""

    @patches.around(paddle.amp.AmpScaler, "_update")
    def _(update: Any, scaler: Any) -> None:
        with Patches("scaler_overflow") as meanwhile:
            meanwhile.set(paddle.Tensor, "__float__", lambda tensor: float(tensor.item()))
            update(scaler)


def stage2_scaling(patches: Patches) -> None:
    """Stage 2 divides float16 gradients as they come, until it meets another kind. It then divides all once more."""

    @patches.around(GroupShardedStage2, "__init__")
    def _(construct: Any, wrapper: Any, /, *arguments: Any, **options: Any) -> None:
        construct(wrapper, *arguments, **options)
        wrapper.scale_in_opt = any(each.trainable and each.dtype != paddle.float16 for each in wrapper.parameters())


def stage3_decay(patches: Patches) -> None:
    """Stage 3 renames each weight `slice@NAME`, so AdamW's `apply_decay_param_fun` no longer knows it."""

    @patches.around(GroupShardedStage3, "_redefine_opt_step")
    def _(redefine: Any, wrapper: Any) -> None:
        if decays := getattr(wrapper._optim, "_apply_decay_param_fun", None):
            wrapper._optim._apply_decay_param_fun = lambda name: decays(name.removeprefix("slice@"))
        redefine(wrapper)


def mark_tied(patches: Patches) -> None:
    """The global norm leaves out what is not "firstly shared".

    Paddle 3.3 marks nothing, and so counts the weight twice. Paddle 2 marks the weight's neighbours too.
    """

    @patches.around(meta_parallel.PipelineLayer, "_synchronize_shared_weights")
    def _(synchronise: Function, /, pipeline: Any) -> None:
        synchronise(pipeline)
        for shared in pipeline.shared_comm.values():
            names, first = shared["weight_attr"], pipeline.global_rank == min(shared["ranks"])
            tied = {id(getattr(shared["layer"], name)) for name in ([names] if isinstance(names, str) else names)}
            for parameter in shared["layer"].parameters():
                parameter.is_firstly_shared = first or id(parameter) not in tied


def moe_routing(patches: Patches) -> None:
    """The kernels that count each expert's tokens and sort them by expert, which only CUDA has. -1 is no expert."""
    if paddle.get_device().startswith("gpu"):
        return

    def count(choices: paddle.Tensor, experts: int) -> paddle.Tensor:
        flat = choices.numpy().ravel()
        return paddle.to_tensor(np.bincount(flat[flat >= 0], minlength=experts))

    def order(choices: paddle.Tensor, ends: paddle.Tensor) -> paddle.Tensor:
        flat = choices.numpy().ravel()
        return paddle.to_tensor(np.argsort(flat, kind="stable")[np.count_nonzero(flat < 0) :])

    patches.set(utils, "_number_count", count)
    patches.set(utils, "_assign_pos", order)
    patches.set(moe_layer, "check_nccl_version_for_p2p", lambda: None)


def scatter_gradient(patches: Patches) -> None:
    """A token that goes to several experts gets a gradient from each. Paddle keeps one of them; this adds them up."""

    @patches.around(moe_layer, "_local_gather")
    def _(gather: Any, rows: paddle.Tensor, places: paddle.Tensor, size: int, maybe_overlap: bool = True) -> Any:
        if not (maybe_overlap and places.shape[0]):
            return gather(rows, places, size, maybe_overlap)
        zeros = paddle.zeros([size, rows.shape[-1]], "float32")
        return paddle.scatter(zeros, places, rows.astype("float32"), overwrite=False).astype(rows.dtype)
