"""The all-to-all that Gloo's process group lacks, made of its all-gather."""

from __future__ import annotations

from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist

from suite.devices.virtual import experts
from suite.patches import Patches


def _gathered(group: Any, tensor: paddle.Tensor) -> tuple[paddle.Tensor, Any]:
    """Every rank's, along a new first axis, and the finished task."""
    everyone = paddle.empty([group.size() * tensor.shape[0], *tensor.shape[1:]], tensor.dtype)
    task = group.all_gather(tensor.contiguous(), everyone)
    task.wait()
    return everyone.reshape([group.size(), *tensor.shape]), task


def supply(patches: Patches) -> None:
    """Also `global_scatter` and `global_gather`, which take tokens to the ranks of their experts and back."""

    def exchange(group: Any, output: paddle.Tensor, sent: paddle.Tensor, sizes: list[int] | None = None) -> Any:
        own = sizes or [sent.shape[0] // group.size()] * group.size()
        ends = np.cumsum(_gathered(group, paddle.to_tensor([0, *own]))[0].numpy(), axis=1)
        padding = paddle.zeros([ends.max() + 1 - sent.shape[0], *sent.shape[1:]], sent.dtype)
        everyone, task = _gathered(group, paddle.concat([sent.detach(), padding]))
        mine = ends[:, group.rank() : group.rank() + 2].tolist()
        paddle.assign(paddle.concat([everyone[rank, start:stop] for rank, (start, stop) in enumerate(mine)]), output)
        return task

    def single(
        out_tensor: paddle.Tensor,
        in_tensor: paddle.Tensor,
        in_split_sizes: list[int] | None = None,
        out_split_sizes: list[int] | None = None,
        group: Any = None,
        sync_op: bool = True,
    ) -> Any:
        return exchange((group or dist.get_group()).process_group, out_tensor, in_tensor, in_split_sizes)

    patches.set(paddle.base.core.ProcessGroupGloo, "alltoall", exchange)
    patches.set(dist, "alltoall_single", single)
    experts.supply(patches)
