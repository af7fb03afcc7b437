"""What a script reported between two updates, on its ranks and alone."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from suite.trace.reported import Reported


@dataclass(frozen=True)
class Evaluation:
    step: int
    """The one that it follows."""
    ranks: list[list[Reported]]
    """By rank, the numbers that may be results."""
    alone: list[list[Reported]] = field(default_factory=list)
    """The same by copy, of those that evaluated, and got the first one's outputs."""
    samples: int = 0
    """How many a copy evaluated."""
    shares: list[int] = field(default_factory=list)
    """How many each shard did."""
    twice: int = 0
    left_out: int = 0
    unlike: list[int] = field(default_factory=list)
    """The ranks whose model gave outputs that a copy's gave for no sample."""
    regrouped: bool = False
    """The batches are others than a copy's, for a reason that is no mistake, such as shuffling."""
    collectives: list[str] = field(default_factory=list)
    """Those that the ranks called meanwhile."""
    weight: str = ""
    buffer: str = ""
    """With `weight`, the first in which the ranks that evaluated differ."""
    precision: str = "fp32"
    aside: list[Reported] = field(default_factory=list)
    """The measures that were printed outside any evaluation. Only `drift` reads them."""

    def renamed(self, change: Callable[[str], str]) -> Evaluation:
        def each(numbers: list[Reported]) -> list[Reported]:
            return [replace(number, name=change(number.name)) for number in numbers]

        return replace(self, ranks=[*map(each, self.ranks)], alone=[*map(each, self.alone)], aside=each(self.aside))


class Printed(NamedTuple):
    """A result that went to a stream or to `logging`."""

    step: int
    name: str
    value: float
    unit: float
