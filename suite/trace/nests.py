"""A batch is any nest of dicts, tuples and lists. Its leaves are usually arrays."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any


def leaves(nest: Any) -> Iterator[Any]:
    if isinstance(nest, Mapping | tuple | list):
        for part in nest.values() if isinstance(nest, Mapping) else nest:
            yield from leaves(part)
    else:
        yield nest


def mapped(function: Callable[..., Any], nest: Any, *others: Any) -> Any:
    """The same nest, with each leaf made from its counterparts in all of them."""
    if isinstance(nest, Mapping):
        return {key: mapped(function, part, *(other[key] for other in others)) for key, part in nest.items()}
    if isinstance(nest, tuple | list):
        parts = [mapped(function, *counterparts) for counterparts in zip(nest, *others, strict=True)]
        return nest._make(parts) if hasattr(nest, "_make") else type(nest)(parts)
    return function(nest, *others)


def refilled(nest: Any, values: Iterable[Any]) -> Any:
    """The same nest, with these for its leaves."""
    supply = iter(values)
    return mapped(lambda leaf: next(supply), nest)


def call(network: Callable[..., Any], inputs: Any) -> Any:
    """A dict is given as keywords, and a tuple in order."""
    if isinstance(inputs, Mapping):
        return network(**inputs)
    return network(*inputs) if isinstance(inputs, tuple) else network(inputs)
