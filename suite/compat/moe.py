"""What Paddle's `MoELayer` needs."""

from __future__ import annotations

from typing import Any

import numpy as np
import paddle
from paddle.incubate.distributed.models.moe import moe_layer, utils

from suite.patches import Patches


def routing(patches: Patches) -> None:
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
