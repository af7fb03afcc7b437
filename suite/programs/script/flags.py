"""Paddle reads its flags from the environment as it is imported. On a rank, that was before the script set them."""

from __future__ import annotations

import builtins
import os
import sys
from typing import Any

import paddle

from suite.devices import cuda
from suite.patches import Function, Patches

PIR = "FLAGS_enable_pir_api"


def at_import() -> None:
    """Apply those that the script has set by the time that it imports Paddle."""
    before, patches = dict(os.environ), Patches("start-up")

    @patches.around(builtins, "__import__")
    def _(load: Function, /, name: str, *rest: Any, **options: Any) -> Any:
        importer = sys._getframe(2).f_globals.get("__name__", "")
        if name.partition(".")[0] == "paddle" and not importer.startswith(("paddle.", "suite.")):
            patches.__exit__()
            _apply({name: text for name, text in os.environ.items() if before.get(name) != text})
        return load(name, *rest, **options)


def _apply(changed: dict[str, str]) -> None:
    had_pir = uses_pir()
    cuda.read_flags(changed)
    if had_pir and not uses_pir():
        _leave_pir()


def uses_pir() -> bool:
    return paddle.get_flags(PIR)[PIR]


def _leave_pir() -> None:
    """Each IR has dtypes of its own, and the tables that modules have already made know only the PIR's."""
    paddle.pir_utils._switch_to_old_ir_()
    old = {new: old for old, new in paddle.pir.core.vartype_to_datatype.items()}
    for module in [module for name, module in sys.modules.items() if name.startswith(("paddle.distributed", "suite."))]:
        for name, table in list(vars(module).items()):
            if (
                isinstance(table, dict | tuple)
                and table
                and all(type(key) is paddle.base.core.DataType for key in table)
            ):
                keys = tuple(old.get(key, key) for key in table)
                setattr(module, name, dict(zip(keys, table.values(), strict=True)) if isinstance(table, dict) else keys)
