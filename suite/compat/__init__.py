"""Every CPU or version shim, and nothing else.

A shim supplies a kernel or transport that the CPU build lacks or gets wrong. Paddle's own machinery still wraps,
partitions and inserts the collectives. Each has a switch under `compat.`, and none applies on GPU.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable

import paddle

from suite.case import Case
from suite.compat import engine, gloo, kernels, old_ir, static_gloo
from suite.patches import Patches

SHIMS: dict[str, Callable[[Patches], None]] = {
    "gloo_groups": gloo.groups,
    "gloo_p2p": gloo.point_to_point,
    "gloo_fp16_sum": static_gloo.fp16_sum,
    "static_gloo": static_gloo.gloo_ring,
    "old_ir_operators": old_ir.operators,
    "engine_gloo": engine.gloo_groups,
    "engine_p2p": engine.point_to_point,
    "engine_iterable": engine.iterable_datasets,
    "sync_batch_norm": kernels.sync_batch_norm,
    "tensor_parallel": kernels.tensor_parallel,
}
ONLY_SINCE_3 = {"gloo_fp16_sum", "old_ir_operators"}


def in_use(case: Case, wanted: Iterable[str]) -> tuple[str, ...]:
    """Those of a strategy's shims that are switched on, and that this device and Paddle need."""
    unneeded = ONLY_SINCE_3 if paddle.__version__.startswith("2.") else set()
    return tuple(
        name for name in wanted if case.device == "cpu" and case.compat.get(name, True) and name not in unneeded
    )


def apply(names: Iterable[str]) -> None:
    for name in names:
        SHIMS[name](Patches(name))
