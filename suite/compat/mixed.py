"""Faults of Paddle's that mixed precision and sharding meet, on any device."""

from __future__ import annotations

from typing import Any

import paddle
from paddle.distributed.fleet.meta_parallel.sharding.group_sharded_stage2 import GroupShardedStage2
from paddle.distributed.fleet.meta_parallel.sharding.group_sharded_stage3 import GroupShardedStage3

from suite.patches import Patches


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
