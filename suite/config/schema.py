"""The structured config: Hydra checks keys and types against it, and `check_ranges` checks the rest."""

from __future__ import annotations

import dataclasses
import functools
import math
import re
import typing
from typing import Any, TypeVar

from hydra.core.config_store import ConfigStore
from omegaconf import OmegaConf
from pydantic import ValidationError

from suite.devices.kinds import NAMES
from suite.errors import UsageError, suggestion
from suite.schema import storage
from suite.schema.case import Settings
from suite.schema.verdict import CHECKS
from suite.trace.formats import HALF

T = TypeVar("T")

MOST_CASES = 1000
MOST_RANKS_PER_NODE = 64
GROUPS = "model", "strategy", "fault", "matrix"
"""Their keys depend on the option chosen, so the class that it names checks them."""

RANGES: dict[str, tuple[float, float]] = {
    "world_size": (1, 1024),
    "steps": (1, 100_000),
    "seed": (0, 2**32 - 1),
    "batch_size": (1, 65_536),
    "accumulate": (1, 1024),
    "loss_factor": (1e-12, 1e12),
    "timeout": (0.1, 86_400),
    "optimizer.lr": (1e-12, 1e12),
    "optimizer.weight_decay": (0, 1e3),
    "optimizer.clip": (1e-12, 1e12),
    "optimizer.warmup": (0, 1e9),
    "optimizer.decay": (1e-3, 1),
    "verify.epochs": (0, 100),
    "verify.resume_world_size": (1, 1024),
    "verify.steps": (1, 100_000),
    "verify.every": (1, 100_000),
    "timing.threshold": (0, 100),
    "timing.budget": (1, 86_400),
    "timing.steps": (2, 10_000),
    "timing.warmup": (0, 10_000),
    "memory.threshold": (0, 100),
}
CHOICES = {
    "precision": ("fp32", "fp64", "fp16", "bf16"),
    "amp_level": ("O1", "O2"),
    "data.name": ("synthetic", "mnist", "images", "text"),
    "launcher.name": ("auto", "launch"),
    "baseline.missing": ("error", "record", "ignore"),
    "verify.reference": ("auto", "per_shard", "global_batch", "none"),
    "verify.device": ("shared", "turns", "offload", "own", "cpu"),
}


def _writable(kind: Any, *extra: Any) -> Any:
    """OmegaConf refuses overrides to a frozen dataclass, so it is given a copy that is not frozen."""
    if not dataclasses.is_dataclass(kind):
        return kind
    name = f"{getattr(kind, '__name__', '')}Config"
    hints = typing.get_type_hints(kind) | ({"steps": Any} if kind is Settings else {})  # a number, or `all`
    # A key's default stands in where the config is that of an older commit, which lacks the key.
    fields = [
        (f.name, _writable(hints[f.name]), dataclasses.field(default=f.default)) for f in dataclasses.fields(kind)
    ]
    # Hydra's launchers pickle the schema, which works only for a class that can be imported by name.
    made = dataclasses.make_dataclass(name, [*fields, *extra], namespace={"__module__": __name__}, kw_only=True)
    globals()[name] = made
    return made


SCHEMA = _writable(Settings, *((group, dict[str, Any], dataclasses.field(default_factory=dict)) for group in GROUPS))


@functools.cache
def register() -> None:
    ConfigStore.instance().store("schema", SCHEMA)
    OmegaConf.register_new_resolver("suite.if", _choose, replace=True)
    OmegaConf.register_new_resolver("suite.rest", _rest, replace=True)
    OmegaConf.register_new_resolver("suite.half", _half, replace=True)


def _choose(condition: Any, yes: Any, no: Any) -> Any:
    return yes if condition is True else no


def _rest(ranks: Any, *degrees: Any) -> int:
    """The degree that the others leave. Bad ones are refused later, by name."""
    usable = all(type(each) is int and each > 0 for each in (ranks, *degrees))
    return max(1, ranks // math.prod(degrees)) if usable else 1


def _half(number: int) -> int:
    return number // 2


def typed(kind: type[T], values: Any, key: str = "") -> T:
    """For what Hydra leaves unchecked: the groups' keys, interpolations, and keys that were added or deleted."""
    # Layers of a plain `Sequential` are named by numbers.
    adapter = storage.adapter(typing.cast(type, kind), extra="forbid", coerce_numbers_to_str=True)
    try:
        return adapter.validate_python([values])[0]
    except ValidationError as error:
        first = error.errors()[0]
    name = ".".join(map(str, [key, *first["loc"][1:]])).strip(".")
    if first["type"] == "unexpected_keyword_argument":
        raise UsageError(f"{name} is not a config key.{suggestion(str(first['loc'][-1]), typing.get_type_hints(kind))}")
    raise UsageError(f"{name} is required." if first["type"] == "missing" else f"{name}: {first['msg']}.")


def check_ranges(flat: dict[str, Any]) -> None:
    for key, (low, high) in RANGES.items():
        value = flat[key]
        if value is not None and not (math.isfinite(value) and low <= value <= high):
            raise UsageError(f"{key}={value} is out of range: it must be from {low:g} to {high:.10g}.")
    if not re.fullmatch(r"[a-z][a-z0-9_]*", device := flat["device"]):  # only the ranks' Paddle knows which there are
        raise UsageError(f"device={device} is not the name of a device.{suggestion(device, NAMES)}")
    for key, choices in CHOICES.items():
        value = flat[key]
        if value is not None and value not in choices:
            raise UsageError(f"{key}={value} is not one of {', '.join(choices)}.{suggestion(value, choices)}")
    for check in set(flat["accept"]) - set(CHECKS):
        raise UsageError(f"accept names {check}, which is not one of {', '.join(CHECKS)}.{suggestion(check, CHECKS)}")
    if flat["verify.device"] == "cpu" and flat["precision"] in HALF:
        raise UsageError(f"verify.device=cpu cannot repeat precision={flat['precision']}: the CPU has no autocast.")
    if flat["amp_level"] == "O2" and flat["precision"] not in HALF:
        raise UsageError(f"amp_level=O2 needs precision=fp16 or precision=bf16, not {flat['precision']}.")
