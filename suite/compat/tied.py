"""A weight that pipeline stages share."""

from __future__ import annotations

from typing import Any

from paddle.distributed.fleet import meta_parallel

from suite.patches import Function, Patches


def mark(patches: Patches) -> None:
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
