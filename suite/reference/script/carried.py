"""The plain tensors that a script carries from step to step, such as a queue of negatives or a running centre.

They are found by name among the variables of its frames. One copy's can so be put into another, and none is ever taken
from the run.
"""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import paddle
from paddle import nn

from suite import callers
from suite.capture import layers
from suite.capture.script.observations import holders
from suite.trace.arrays import Named
from suite.trace.digests import quick

MOST_VISITED, MOST_PARTS, MOST_ELEMENTS = 20_000, 1024, 2**24


class Carried:
    def __init__(self) -> None:
        self._first: dict[str, str] | None = None
        self._moved: set[str] = set()

    def read(self) -> Named:
        """Those that have changed since the first step began."""
        found = {name: np.array(each) if isinstance(each, np.ndarray) else layers.array(each) for name, each in _held()}
        digests = {name: quick(array) for name, array in found.items()}
        self._first = digests if self._first is None else self._first
        self._moved |= {name for name in found if digests[name] != self._first.get(name)}
        return {name: found[name] for name in self._moved & found.keys()}


def write(given: Named) -> None:
    """A tensor gets new memory, since its own may be a view of the data set."""
    for name, held in _held() if given else ():
        if name in given and isinstance(held, paddle.Tensor):
            held.data = layers.like(given[name].copy(), held)
        elif name in given and held.shape == given[name].shape and held.flags.owndata and held.flags.writeable:
            held[...] = given[name]


def _held() -> Iterator[tuple[str, Any]]:
    """Breadth first, so that each goes by its shortest name."""
    frames = [each for each in callers.stack() if callers.owner_of(each) != callers.PADDLE]
    waiting = deque[tuple[str, Any]]((each.f_code.co_name, dict(each.f_locals)) for each in reversed(frames))
    seen: dict[int, Any] = {}
    while waiting and len(seen) < MOST_VISITED:
        name, value = waiting.popleft()
        if id(value) in seen:
            continue
        seen[id(value)] = value
        if not issubclass(type(value), paddle.Tensor | np.ndarray):
            waiting += ((f"{name}.{key}", part) for key, part in itertools.islice(_parts(value), MOST_PARTS))
        elif any(True for _ in holders(value)) and getattr(value, "stop_gradient", True):
            numeric = not isinstance(value, np.ndarray) or value.dtype.kind in "biuf"
            yield from [(name, value)] if numeric and 0 < value.size <= MOST_ELEMENTS else []


def _parts(value: Any) -> Iterator[tuple[Any, Any]]:
    kind = type(value)
    if issubclass(kind, dict):
        return iter([(key, part) for key, part in list(dict.items(value))[:MOST_PARTS] if isinstance(key, str | int)])
    if kind in (list, tuple, deque):
        return enumerate(list(value) if len(value) <= MOST_PARTS else ())
    if issubclass(kind, nn.Layer):
        own = {key: part for key, part in vars(value).items() if not key.startswith("_")}
        return iter([*own.items(), *value.named_children(), *value.named_buffers(include_sublayers=False)])
    is_users = callers.is_users_class(kind) and not issubclass(kind, paddle.io.Dataset | paddle.optimizer.Optimizer)
    return iter(list(getattr(value, "__dict__", {}).items()) if is_users else ())
