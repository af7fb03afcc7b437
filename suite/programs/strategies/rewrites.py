"""Graph passes, and the evidence that an option really changed a static program."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import paddle
from paddle.distributed import passes

from suite.capture import scopes
from suite.errors import UnsupportedError, UsageError, suggestion
from suite.schema.record import Rewrite

__all__ = ["Rewrite", "apply_passes", "of_option", "try_passes"]
ALL_REDUCE = "all_reduce", "c_allreduce_sum", "all_gather"
UPSTREAM_PASSES = "fuse_all_reduce", "fuse_elewise_add_act", "build_cinn"


def _reductions(program: Any) -> list[Any]:
    return [op for op in scopes.operators(program) if op.type in ALL_REDUCE]


def _repeated(program: Any) -> int:
    return sum(any(".subprog_" in name for name in op.output_arg_names) for op in scopes.operators(program))


def _conditional(program: Any) -> int:
    return sum(op.type == "conditional_block" for op in scopes.operators(program))


def _in_float16(program: Any) -> int:
    types = [op.block._var_recursive(op.input_arg_names[0]).dtype for op in _reductions(program)]
    return types.count(paddle.base.core.VarDesc.VarType.FP16)


COUNTED: dict[str, tuple[str, Callable[[Any], int]]] = {
    "fuse_all_reduce": ("all-reduce operators", lambda program: len(_reductions(program))),
    "gradient_merge": ("conditional blocks", _conditional),
    "recompute": ("repeated forward operators", _repeated),
    "fp16_allreduce": ("float16 exchanges", _in_float16),
}
"""By option, what it adds to a program or takes away."""


def of_option(option: str, without: Any, within: Any) -> Rewrite:
    """From the program as it is built without the option, and with it."""
    what, count = COUNTED[option]
    return Rewrite(option, what, count(without), count(within))


def apply_passes(names: list[str]) -> Iterator[Rewrite]:
    """To the default programs."""
    main, startup = paddle.static.default_main_program(), paddle.static.default_startup_program()
    for name in names:
        before = len(scopes.operators(main))
        passes.new_pass(name).apply([main], [startup], passes.PassContext())
        yield Rewrite(name, "operators", before, len(scopes.operators(main)))


def try_passes(names: list[str]) -> None:
    """Refuse a pass that this build lacks, or that would leave the default program as it is."""
    known = {*passes.pass_base.PassBase._REGISTERED_PASSES, *UPSTREAM_PASSES}
    for name in names:
        if name not in known:
            raise UsageError(f"strategy.passes names {name}, which is no pass.{suggestion(str(name), known)}")
        if name == "fuse_all_reduce":
            raise UnsupportedError(
                "That pass needs NCCL's operators. strategy.fuse_all_reduce=true is fleet's own fusion."
            )
        try:
            rewrite = next(apply_passes([name]))
        except Exception as error:
            cause = " ".join(str(error).split())[:160]
            raise UnsupportedError(f"Paddle {paddle.__version__} cannot apply the pass {name}: {cause}") from None
        if rewrite.within == rewrite.without:
            raise UnsupportedError(f"The pass {name} finds nothing to rewrite in this model.")
