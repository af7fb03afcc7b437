"""What a script does beside training: what it saves, evaluates and logs. Only `drift` reads these."""

from __future__ import annotations

import contextlib
import math
import numbers
import re
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import paddle

from suite.capture import layers
from suite.capture.clock import Clock
from suite.capture.script.outlets import OutletListener, plain_numbers
from suite.trace import nests
from suite.trace.arrays import Array, sketch

MOST_PER_STEP = 1000
_MEASURES_THE_MACHINE = re.compile(
    r"time|second|speed|throughput|duration|latency|elapsed|flop|memory|date\b|_cost|/s$|per_s|stamp"
    r"|(^|[^a-z])(ips|[sqtf]ps|eta|secs?|ms|mfu|mem|rss|pid|perf|util)($|[^a-z])"
)


def measures_the_machine(name: str) -> bool:
    return bool(_MEASURES_THE_MACHINE.search(name.lower()))


def holders(nest: Any) -> Iterator[Any]:
    """The tensors and arrays whose values can be read."""
    for leaf in nests.leaves(nest):
        if layers.is_readable(leaf) or (isinstance(leaf, np.ndarray) and leaf.dtype != object):
            yield leaf


def arrays(nest: Any) -> Iterator[Array]:
    return (leaf if isinstance(leaf, np.ndarray) else layers.array(leaf) for leaf in holders(nest))


@contextlib.contextmanager
def output_hook(layer: paddle.nn.Layer, look: Callable[[Any], None]) -> Iterator[None]:
    hook = layer.register_forward_post_hook(lambda _, inputs, output: look(output))
    try:
        yield
    finally:
        hook.remove()


class Observations(OutletListener):
    def __init__(self, clock: Clock, rank: int) -> None:
        self._clock, self._rank = clock, rank
        self._found: dict[str, tuple[float, ...]] = {}
        self._counts: Counter[str] = Counter()
        self.saves = 0

    def take_step(self) -> dict[str, tuple[float, ...]]:
        found, self._found, self._counts = self._found, {}, Counter()
        return found

    def add(self, label: str, nest: Any) -> None:
        """All that comes under one label in a step makes one sketch, in which neither names nor order count."""
        if label not in self._found and len(self._found) >= MOST_PER_STEP:
            return
        with self._clock.paused():
            values = [*arrays(nest), *(np.array(n) for n in nests.leaves(nest) if isinstance(n, numbers.Real))]
            sketches = [sketch(np.nan_to_num(each, posinf=0, neginf=0)) for each in values if each.dtype.kind in "biuf"]
            norms, *projections = zip(self._found.get(label, sketch(np.zeros(1))), *sketches, strict=True)
            self._found[label] = math.hypot(*norms), *map(math.fsum, projections)

    def _numbered(self, label: str) -> str:
        self._counts[label] += 1
        return label if self._counts[label] == 1 else f"{label} #{self._counts[label]}"

    def logged(self, name: str, value: Any) -> None:
        if not measures_the_machine(name):
            self.add(self._numbered(f"metric {name}"), value)

    def saved(self, obj: Any, path: Any) -> None:
        """By the file's ending: its name may hold the date."""
        self.saves += 1
        ending = Path(path).suffix if isinstance(path, str | Path) else ""
        label = self._numbered(f"saved {ending if ending[1:].isalpha() else 'unnamed'} file of rank {self._rank}")
        self.add(label, list(arrays(obj)))
        for key, number in plain_numbers(obj):
            if not measures_the_machine(key):
                self.add(f"{label}: {key}", number)

    def evaluating(self, layer: paddle.nn.Layer) -> contextlib.AbstractContextManager[None]:
        name = type(getattr(layer, "_layers", layer)).__name__
        return output_hook(layer, lambda output: self.add(f"evaluation {name}", output))

    def updated(self, metric: Any, given: Any) -> None:
        self.add(f"metric {type(metric).__name__}.update", given)

    def measured(self, label: str, result: Any, metric: Any) -> None:
        self.add(f"metric {label}", result)
