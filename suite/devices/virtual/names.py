"""Paddle's Python knows some devices by name. This lets the virtual one in where it lets `npu` in, and no further."""

from __future__ import annotations

import importlib
import inspect
import operator
from typing import Any

from suite.devices.kinds import VIRTUAL

FLEET = "paddle.distributed.fleet"
TABLES = [(f"{FLEET}.utils.tensor_fusion_helper", "alignment"), ("paddle.optimizer.fusion_utils", "alignment")]
FUNCTIONS = [
    ("paddle.amp.auto_cast", "_is_custom_device_bfloat16_supported"),
    (f"{FLEET}.meta_optimizers.dygraph_optimizer.hybrid_parallel_optimizer", "HybridParallelClipGrad._comm_and_clip"),
    (f"{FLEET}.meta_parallel.sharding.group_sharded_utils", "cvt_to_device"),
]


def admit() -> None:
    for table in _present(TABLES):
        table[VIRTUAL] = table["npu"]
    # The name is a constant of the function's code. All else in the function stays Paddle's.
    for function in map(inspect.unwrap, _present(FUNCTIONS)):
        function.__code__ = function.__code__.replace(co_consts=_renamed(function.__code__.co_consts))


def _present(places: list[tuple[str, str]]) -> list[Any]:
    found = []
    for module, name in places:
        try:
            found.append(operator.attrgetter(name)(importlib.import_module(module)))
        except (ImportError, AttributeError):  # not in this release
            continue
    return found


def _renamed(constant: Any) -> Any:
    if isinstance(constant, tuple):
        return tuple(map(_renamed, constant))
    return VIRTUAL if constant == "npu" else constant
