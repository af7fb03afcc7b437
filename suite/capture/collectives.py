"""Collectives that a model calls itself."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import paddle
import paddle.distributed as dist
from paddle import nn

from suite import callers
from suite.patches import Patches

NAMES = (
    *("all_reduce", "all_gather", "all_gather_object", "broadcast", "reduce", "reduce_scatter"),
    *("alltoall", "alltoall_single"),
)
TAPS = "suite.patches", "suite.capture."
NOT_THE_MODEL = "paddle.", "suite.shims.", "suite.devices.", "suite.programs.", "suite.tools.faults."


def watch(patches: Patches, report: Callable[[str], None]) -> None:
    """Report each one that is called directly, and not by Paddle or a shim, with its file and line."""
    for module in dist, dist.stream:
        for name in filter(vars(module).__contains__, NAMES):

            @patches.around(module, name)
            def _(original: Any, /, *arguments: Any, **options: Any) -> Any:
                caller = next(each for each in callers.outwards() if not callers.module_of(each).startswith(TAPS))
                if not callers.module_of(caller).startswith(NOT_THE_MODEL):
                    report(f"{original.__name__} at {callers.place(caller)}")
                return original(*arguments, **options)


def alone() -> None:
    """Give them their meaning in a world of one, for processes that have no group."""
    patches = Patches("a world of one")
    for name in "all_reduce", "broadcast", "broadcast_object_list", "reduce", "barrier":
        patches.set(dist, name, lambda *arguments, **options: None)
    patches.set(dist, "all_gather", lambda tensor_list, tensor, *rest, **options: _gather(tensor_list, tensor.detach()))
    patches.set(dist, "all_gather_object", lambda object_list, obj, *rest, **options: _gather(object_list, obj))


def _gather(gathered: Any, own: Any) -> None:
    gathered[:] = [own] if isinstance(gathered, list) else own


def norm_alone(layer: nn.SyncBatchNorm, x: paddle.Tensor) -> paddle.Tensor:
    """One process holds the whole batch, so there is nothing to synchronise."""
    options = {"momentum": layer._momentum, "epsilon": layer._epsilon, "data_format": layer._data_format}
    return nn.functional.batch_norm(
        x, layer._mean, layer._variance, layer.weight, layer.bias, layer.training, **options
    )
