"""The shims, and nothing else.

A shim supplies a kernel or transport that a build lacks, or steers round a fault of Paddle's. Paddle's own machinery
still wraps, partitions and inserts the collectives. Each has a switch under `compat.`, and is named in the report.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal

from suite.devices.survey import PADDLE_2
from suite.patches import Patches
from suite.schema.case import Case
from suite.shims import any_device, auto_parallel, batch_norm, gloo, gpu_only, old_ir, static_gloo, tensor_parallel


@dataclass(frozen=True)
class Shim:
    install: Callable[[Patches], None]
    on: Literal["cpu", "the host", "every device"] = "cpu"
    """The host is the CPU and the virtual device, which runs the CPU's kernels."""
    since: int = 2
    """The first major version of Paddle that needs it."""

    def applies(self, device: str) -> bool:
        reaches = self.on in (device, "every device") or (self.on == "the host" and device in ("cpu", "virtual"))
        return reaches and not (self.since > 2 and PADDLE_2)


SHIMS = {
    "gloo_groups": Shim(gloo.groups),
    "gloo_p2p": Shim(gloo.point_to_point),
    "checkpoint_place": Shim(auto_parallel.checkpoint_place),
    "reshard_partial": Shim(auto_parallel.reduce_scatter),
    "mesh_coordinates": Shim(auto_parallel.mesh_coordinates, on="every device", since=3),
    "engine_barrier": Shim(auto_parallel.no_barrier),
    "gloo_all_to_all": Shim(gloo.all_to_all),
    "moe_routing": Shim(any_device.moe_routing, on="every device"),
    "moe_scatter": Shim(any_device.scatter_gradient, on="every device"),
    "gloo_fp16_sum": Shim(static_gloo.fp16_sum, since=3),
    "static_gloo": Shim(static_gloo.gloo_ring),
    "old_ir_operators": Shim(old_ir.operators, on="every device", since=3),
    "engine_gloo": Shim(auto_parallel.gloo_groups),
    "engine_p2p": Shim(auto_parallel.point_to_point),
    "engine_iterable": Shim(auto_parallel.iterable_datasets),
    "sync_batch_norm": Shim(batch_norm.sync_batch_norm),
    "uneven_batch_norm": Shim(batch_norm.uneven_batch_norm, on="every device"),
    "tensor_parallel": Shim(tensor_parallel.kernels),
    "embedding_fp64": Shim(tensor_parallel.embedding_fp64, on="the host"),
    "gpu_names": Shim(gpu_only.gpu_names, on="the host"),
    "fused_buffers": Shim(gpu_only.fused_buffers, since=3),
    "flashmask": Shim(gpu_only.flashmask, since=3),
    "fused_rms_norm": Shim(gpu_only.fused_rms_norm, since=3),
    "mark_tied": Shim(any_device.mark_tied, on="every device"),
    "scaler_overflow": Shim(any_device.scaler_overflow, on="every device"),
    "stage2_scaling": Shim(any_device.stage2_scaling, on="every device"),
    "stage3_decay": Shim(any_device.stage3_decay, on="every device"),
}


def in_use(case: Case, wanted: Iterable[str]) -> tuple[str, ...]:
    """Those of a strategy's shims that are switched on, and that this device and Paddle need."""
    return tuple(name for name in wanted if case.compat.get(name, True) and SHIMS[name].applies(case.device))


def apply(names: Iterable[str], on_use: Callable[[str], None] | None = None) -> None:
    """`on_use` is told the name of each shim that is called, once."""
    for name in names:
        SHIMS[name].install(_Telling(name, on_use) if on_use else Patches(name))


class _Telling(Patches):
    def __init__(self, name: str, on_use: Callable[[str], None]) -> None:
        super().__init__(name)
        self._tell, self._process = functools.cache(lambda: on_use(name)), os.getpid()

    def set(self, owner: Any, name: str, value: Any) -> None:
        def told(*arguments: Any, **options: Any) -> Any:
            if os.getpid() == self._process:  # a loader's worker shares the connection
                self._tell()
            return value(*arguments, **options)

        super().set(owner, name, functools.wraps(value)(told) if callable(value) else value)
