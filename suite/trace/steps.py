"""One step of a trace: as a rank reports it, and with all ranks side by side."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from suite.trace import spill
from suite.trace.arrays import Array, Named, Tensors
from suite.trace.draws import Draw
from suite.trace.kinds import Key, Kind
from suite.trace.mesh import Position
from suite.trace.placements import Placements, assemble

Sparse = dict[str, tuple[list[int], Array]]
"""Sparse gradients as row numbers, which may repeat, and rows."""


@dataclass
class Local:
    """The tensors that one rank holds."""

    arrays: Tensors = field(default_factory=dict)
    placements: dict[Key, Placements] = field(default_factory=dict)
    """Of those that are not whole."""

    def add(self, key: Key, array: Array, placements: Placements = ()) -> None:
        self.arrays[key] = spill.kept(array)
        if placements:
            self.placements[key] = placements

    def __or__(self, other: Local) -> Local:
        return Local(self.arrays | other.arrays, self.placements | other.placements)


class Held(NamedTuple):
    """Stands for a rank's tensor. The array itself travels once, however many ranks hold it."""

    digest: str
    placements: Placements = ()


@dataclass(frozen=True)
class RankStep:
    """One rank's account of one step; of the evaluation, if `step` is None."""

    step: int | None
    position: Position
    tensors: dict[Key, Held]
    loss: float | None = None
    terms: int = 0
    overflow: bool = False
    loss_scale: float = 1.0
    sparse: Sparse = field(default_factory=dict)
    script: Any = None
    """What only a script's reference needs, such as the batches that the rank read."""
    draws: tuple[Draw, ...] = ()

    def only(self, wanted: Callable[[Key], bool]) -> RankStep:
        return replace(self, tensors={key: held for key, held in self.tensors.items() if wanted(key)})


@dataclass(frozen=True)
class Snapshot:
    """Every rank's account of one step, with the arrays by digest."""

    ranks: list[RankStep]
    arrays: dict[str, Array]
    received: int = field(default=0, compare=False)

    @property
    def step(self) -> int | None:
        return self.ranks[0].step

    def holders(self, key: Key) -> Iterator[tuple[int, Held]]:
        return ((number, rank.tensors[key]) for number, rank in enumerate(self.ranks) if key in rank.tensors)

    def of_rank(self, number: int) -> Snapshot:
        return Snapshot([self.ranks[number]], self.arrays)

    def only(self, wanted: Callable[[Key], bool]) -> Snapshot:
        return replace(self, ranks=[rank.only(wanted) for rank in self.ranks])

    def whole(self, *kinds: Kind, old: bool = False, shard: int | None = None) -> Tensors:
        """Whole tensors. Each part comes from a rank of `shard` if one holds it, and else from the first that does."""
        parts: dict[Key, dict[Placements, Array]] = {}
        for rank in sorted(self.ranks, key=lambda rank: rank.position.shard != shard):
            for key, held in rank.tensors.items():
                if key.kind in kinds and key.old == old:
                    parts.setdefault(key._replace(old=False), {}).setdefault(held.placements, self.arrays[held.digest])
        return {key: assemble(found) for key, found in parts.items()}

    def named(self, kind: Kind, old: bool = False, shard: int | None = None) -> Named:
        return {key.name: array for key, array in self.whole(kind, old=old, shard=shard).items()}
