"""Which of the run's tensors each of the copy's is, and how fused ones are laid out."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from suite.reference.script.protocol import CannotRepeatError, Shapes
from suite.trace.arrays import Array, Named
from suite.trace.kinds import Kind
from suite.trace.placements import Shard
from suite.trace.steps import Snapshot

MOST_LAYOUTS = 9
SAME_WAY, MOST_COLUMNS = 0.7, 0.9
"""A cosine, and the share of a weight's columns that must reach it."""
Layout = dict[str, Array]
"""For each fused tensor: where each column of the one-rank model's lies among the ranks' slices, side by side."""


class UnmatchedError(CannotRepeatError):
    """The two models do not have the same weights."""


class CutByHandError(UnmatchedError):
    """A rank's weight is smaller than the one of that name is alone, and nothing says which part of it that is."""


@dataclass
class Matching:
    layout: Layout = field(default_factory=dict)
    names: dict[str, str] = field(default_factory=dict)
    """The run's name for each of the copy's tensors."""
    guessed: bool = False
    """The names differ, and so does the order of the shapes."""
    unmatched: UnmatchedError | None = None
    """Why the names are still an earlier step's. A copy that evaluates has yet to change what it trains."""

    def settle(self, copy: Shapes, run: Named, trained: set[str]) -> None:
        self.unmatched = None
        try:
            self._pair(copy, run, trained)
        except UnmatchedError as error:
            if not self.names:
                raise
            self.unmatched, self.names = error, {own: name for own, name in self.names.items() if name in run}

    def _pair(self, copy: Shapes, run: Named, trained: set[str]) -> None:
        shapes = {name: array.shape for name, array in run.items()}
        weights = {name: shape for name, shape in shapes.items() if name in trained}
        names = _paired(copy.trained, weights)
        if len(names) != len(copy.trained) or len(names) != len(weights):
            if cut := [n for n, part in weights.items() if math.prod(part) < math.prod(copy.trained.get(n, part))]:
                raise CutByHandError(
                    f"each rank holds only a part of {cut[0]}, and nothing says which. Use fleet's parallel layers, "
                    "or distributed tensors"
                )
            odd = next(iter([*(copy.trained.keys() - names.keys()), *(weights.keys() - names.values())]))
            raise UnmatchedError(
                f"alone, the script trains other weights than its ranks do between them, such as {odd}"
            )
        renamed = any(own != theirs for own, theirs in names.items())
        self.guessed = renamed and list(copy.trained.values()) != list(weights.values())
        others = {name: shape for name, shape in shapes.items() if name not in trained}
        named_alike = {name: name for name, shape in copy.others.items() if others.get(name) == shape}
        self.names = names | (_paired(copy.others, others) if renamed else named_alike)

    def to_copy(self, arrays: Named) -> Named:
        return {own: self.arranged(name, arrays[name]) for own, name in self.names.items() if name in arrays}

    def arranged(self, name: str, array: Array) -> Array:
        """One of the run's, as the copy lays it out."""
        return array[..., self.layout[name]] if name in self.layout else array

    def to_run(self, arrays: Named) -> Named:
        return {self.names[own]: self.restored(own, array) for own, array in arrays.items() if own in self.names}

    def restored(self, own: str, array: Array) -> Array:
        order = self.layout.get(self.names[own])
        return array[..., np.argsort(order)] if order is not None and array.shape[-1:] == order.shape else array


def _paired(copy: dict[str, tuple[int, ...]], run: dict[str, tuple[int, ...]]) -> dict[str, str]:
    """By name if the names agree. A pipeline's are often numbers: then the n-th of a shape goes with the n-th."""
    if copy == run:
        return {name: name for name in copy}
    by_shape: defaultdict[tuple[int, ...], list[str]] = defaultdict(list)
    for name, shape in reversed(run.items()):
        by_shape[shape].append(name)
    return {name: by_shape[shape].pop() for name, shape in copy.items() if by_shape[shape]}


def layouts(now: Snapshot) -> Iterator[Layout]:
    """Plain slices first. If there are more, the run has weights that may be fused.

    A column-parallel weight that is wider than the row-parallel one after it holds several: a query, key and value,
    or a gate and its input. A rank may hold a slice of the whole, or a slice of each.
    """
    cuts = {
        key.name: held.placements[0]
        for rank in now.ranks
        for key, held in rank.tensors.items()
        if key.kind is Kind.START and held.placements and isinstance(held.placements[0], Shard)
    }
    families: defaultdict[tuple[int, int, int], list[str]] = defaultdict(list)
    waiting: list[tuple[str, Shard]] = []
    for name, cut in cuts.items():
        if cut.dim == -1:
            waiting.append((name, cut))
            continue
        for column, wide in waiting:
            if wide.size > cut.size:
                families[wide.size, cut.size, wide.size // (wide.stop - wide.start)].append(column)
        waiting = []
    choices = [[None, *_orders(*family)] for family in families]
    for chosen in itertools.islice(itertools.product(*choices), MOST_LAYOUTS):
        pairs = zip(families.values(), chosen, strict=True)
        yield {name: order for names, order in pairs if order is not None for name in names}


def columns_agree(run: Named, copy: Named, fused: set[str]) -> bool:
    """Whether the fused weights' gradients point the same way, column by column. That tells a layout despite a fault.

    A wrong layout gives a third of the columns or more another part to play, and so an unrelated gradient.
    """
    matrices = [name for name in fused if name in run and name in copy and run[name].ndim == 2]
    return bool(matrices) and all(_share_alike(run[name], copy[name]) >= MOST_COLUMNS for name in matrices)


def _share_alike(one: Array, other: Array) -> float:
    def dot(first: Array, second: Array) -> Array:
        return np.einsum("ij,ij->j", first, second, dtype=np.float64)

    return float(np.mean(dot(one, other) > SAME_WAY * np.sqrt(dot(one, one) * dot(other, other))))


def _orders(width: int, narrow: int, ranks: int) -> Iterator[Array]:
    """For parts of one width, and for a query with a narrower key and value."""
    equal, rest = (narrow,) * (width // narrow), (width - narrow) // 2
    for parts in dict.fromkeys([equal, (narrow, rest, rest)]):
        if sum(parts) == width and not any(part % ranks for part in parts):
            by_rank = np.arange(width).reshape(ranks, -1)
            blocks = np.split(by_rank, np.cumsum(parts[:-1]) // ranks, axis=1)
            yield np.concatenate([block.reshape(-1) for block in blocks])
