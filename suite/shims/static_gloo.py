"""Static programs on Gloo."""

from __future__ import annotations

import functools
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import paddle
import paddle.distributed as dist
from paddle.distributed.fleet import meta_optimizers

from suite.devices.survey import PADDLE_2
from suite.patches import Patches

core = paddle.base.core


def operators(program: Any, *types: str) -> Iterator[tuple[Any, int, Any]]:
    """Block, index and operator, last first, so that the caller may replace each."""
    for block in program.blocks:
        yield from ((block, i, op) for i, op in reversed(list(enumerate(block.ops))) if op.type in types)


@functools.cache
def gloo_context(ring: int, rank: int, size: int) -> None:
    core.CommContextManager.create_gloo_comm_context(core.create_or_get_global_tcp_store(), str(ring), rank, size)
    if PADDLE_2 and ring == 0:  # its c_allreduce_sum has a Gloo context of its own
        workdir, temporary = Path.cwd(), tempfile.gettempdir()
        os.chdir(temporary)  # it leaves an http.log
        tempfile.tempdir = "/proc/self/cwd"  # it makes a Unix socket there, whose path cannot exceed 107 bytes
        dist.gloo_init_parallel_env(rank, size, os.environ["PADDLE_TRAINER_ENDPOINTS"].split(",")[0])
        tempfile.tempdir = temporary
        os.chdir(workdir)


def _after_fleet(patches: Patches, mend: Callable[[Any], None]) -> None:
    """Mend both programs once fleet has inserted its collectives."""

    @patches.around(meta_optimizers.RawProgramOptimizer, "minimize_impl")
    def _(minimize: Any, self: Any, *arguments: Any, **options: Any) -> Any:
        result = minimize(self, *arguments, **options)
        mend(self.main_program)
        mend(self.startup_program)
        return result


def gloo_ring(patches: Patches) -> None:
    """Fleet knows only NCCL-like communicators, and waits on streams that a CPU does not have."""

    def connect(helper: Any, program: Any, own: str, endpoints: list[str], rank: int, ring: int, *rest: Any) -> None:
        gloo_context(ring, rank, len(endpoints))

    def drop_stream_waits(program: Any) -> None:
        for block, index, _ in operators(program, "c_sync_comm_stream", "c_sync_calc_stream"):
            block._remove_op(index)

    patches.set(meta_optimizers.common.CollectiveHelper, "_init_communicator", connect)
    patches.set(
        dist.collective, "_init_parallel_env", lambda backend: gloo_context(0, dist.get_rank(), dist.get_world_size())
    )
    _after_fleet(patches, drop_stream_waits)


def fp16_sum(patches: Patches) -> None:
    """Gloo's float16 sum gives infinity for 1 + 2 on Paddle 3. Gather in float16, and add up locally."""
    _after_fleet(patches, _gather_then_sum)


def _gather_then_sum(program: Any) -> None:
    half, single, size = core.VarDesc.VarType.FP16, core.VarDesc.VarType.FP32, dist.get_world_size()
    for block, index, op in operators(program, "all_reduce"):
        gradient = block._var_recursive(op.input("x")[0])
        if gradient.dtype != half:
            continue
        ring, role = op.attr("ring_id"), op.attr("op_role")
        gathered = block.create_var(name=f"{gradient.name}.gathered", dtype=half)
        wide, rows, shape, total = (block.create_var(name=f"{gradient.name}.{n}", dtype=single) for n in range(4))
        replacement = [
            ("all_gather", {"x": gradient}, {"out": gathered}, {"ring_id": ring, "nranks": size}),
            ("cast", {"X": gathered}, {"Out": wide}, {"in_dtype": half, "out_dtype": single}),
            ("reshape2", {"X": wide}, {"Out": rows, "XShape": shape}, {"shape": [size, *gradient.shape]}),
            ("reduce_sum", {"X": rows}, {"Out": total}, {"dim": [0]}),
            ("cast", {"X": total}, {"Out": gradient}, {"in_dtype": single, "out_dtype": half}),
        ]
        block._remove_op(index)
        for offset, (kind, inputs, outputs, attributes) in enumerate(replacement):
            block._insert_op(
                index + offset, type=kind, inputs=inputs, outputs=outputs, attrs=attributes | {"op_role": role}
            )
