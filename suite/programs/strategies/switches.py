"""The switches of fleet's `DistributedStrategy`, as `strategy.fleet.KEY` sets them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from paddle.distributed import fleet

from suite.errors import UsageError, suggestion
from suite.schema.case import flatten

LAYOUT = "_degree", "pipeline_configs.accumulate_steps", "pipeline_configs.micro_batch_size"
"""Endings of the names that follow from the case. Set apart from it, they would make the reference wrong."""


def _names(message: Any, prefix: str = "") -> Iterator[str]:
    for field in message.fields:
        if field.message_type:
            yield from _names(field.message_type, f"{prefix}{field.name}.")
        else:
            yield prefix + field.name


def resolved(switches: Mapping[str, Any]) -> dict[str, Any]:
    """By their full dotted names. The end of a name will do, if no other switch ends so."""
    known, found = list(_names(fleet.DistributedStrategy().strategy.DESCRIPTOR)), {}
    for key, value in flatten(switches):
        names = [key] if key in known else [name for name in known if name.endswith(f".{key}")]
        if not names:
            ends = {".".join(name.split(".")[-1 - key.count(".") :]): None for name in known}
            hint = suggestion(key, ends) or suggestion(key, known)
            raise UsageError(f"strategy.fleet.{key} is not a switch of this Paddle's DistributedStrategy.{hint}")
        if len(names) > 1:
            raise UsageError(f"strategy.fleet.{key} could be any of {', '.join(names)}. Give the full name.")
        if names[0].startswith(("hybrid_configs.", "pipeline_configs.")) and names[0].endswith(LAYOUT):
            raise UsageError(f"strategy.fleet.{key} follows from the strategy's own keys and batch_size. Set those.")
        if value is not None:
            found[names[0]] = value
    return found


def apply(strategy: Any, switches: Mapping[str, Any]) -> Any:
    """Inner keys are set directly: Paddle's setters drop a misspelt one in silence, and cannot reach them all."""
    for name, value in resolved(switches).items():
        *path, last = name.split(".")
        message = strategy.strategy
        for part in path:
            message = getattr(message, part)
        if not path and hasattr(type(strategy), last):  # these setters may do more than store the value
            _check(name, value, getattr(message, last))
            setattr(strategy, last, value)
        elif hasattr(present := getattr(message, last, None), "extend") or present is None:
            _refill(name, present, value)
        else:
            _check(name, value, present)
            try:
                setattr(message, last, value)
            except ValueError as error:
                raise UsageError(f"strategy.fleet.{name}: {error}.") from None
    return strategy


def _check(name: str, value: Any, default: Any) -> None:
    if type(value) is not type(default) and not (type(value) is int and type(default) is float):
        raise UsageError(f"strategy.fleet.{name} must be of type {type(default).__name__}, not {value!r}.")


def _refill(name: str, entries: Any, value: Any) -> None:
    if entries is None:
        raise UsageError(f"strategy.fleet.{name} lies within a list of settings, which cannot be set from here.")
    _check(name, value, [])
    try:
        del entries[:]
        entries.extend(value)
    except (TypeError, ValueError) as error:
        raise UsageError(f"strategy.fleet.{name}: {error}.") from None
