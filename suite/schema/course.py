"""A script's data sets and epochs: what a rank saw of them, and how its miniature shortens them."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

BY_HAND = -1
LEAST_SAMPLES = 16
"""That an evaluation keeps, so that its result is seldom right by chance."""


@dataclass(frozen=True)
class Feeder:
    """A loader with its data set, or a data set that the script reads by itself."""

    kind: str
    """The data set's class."""
    length: int
    """Its real length. 0 if that is not known, as for an endless stream."""
    shown: int
    """The length that the script was shown; negative if it was shown the real one first, and then a shorter one."""
    batch: int
    """Samples in one rank's batch."""
    batches: int
    """In one rank's epoch."""
    readers: int = 1
    """Among how many ranks its sampler divides the set."""
    turn: int = 0
    """How many loaders the script had made before it, or BY_HAND."""
    stream: bool = False
    workers: int = 0
    fingerprint: str = ""
    trains: bool = False
    accumulated: int = 1
    """Batches in one step."""
    steps: int = 1
    """Steps on one batch."""

    @property
    def label(self) -> str:
        return f"{self.kind} {self.length}"


@dataclass(frozen=True)
class Course:
    """How far one rank has followed a script."""

    feeders: tuple[Feeder, ...] = ()
    starts: tuple[int, ...] = ()
    """The step in which each epoch began."""
    epochs: int = 0
    """How many it has finished."""
    evaluations: tuple[int, ...] = ()
    """For each, how many steps had been taken by then. So too for the saves, of which several in a row are one."""
    saves: tuple[int, ...] = ()

    def epoch_of(self, step: int) -> int | None:
        return sum(start <= step for start in self.starts) - 1 if self.starts else None


@dataclass(frozen=True)
class Shortening:
    """What makes a launch the miniature. Ranks and copies are given the same."""

    lengths: dict[str, int] = field(default_factory=dict)
    """By the label of a data set, the length to show."""
    unit: int = 0
    """Any other set that is given to a loader keeps its remainder modulo this. With 0 it stays whole."""
    training: list[list[Feeder]] = field(default_factory=list)
    """By rank, those that train, with the length to show and the batches that are left."""
    steps: int = 0
    seconds: float = 0
    """With `steps`, the most that it takes."""
    alone: bool = False
    """It is for a copy, or for one rank that runs as a copy would, on its own data."""

    def of_rank(self, rank: int) -> list[Feeder]:
        """A script may resume on more ranks than it began with."""
        return self.training[rank % len(self.training)] if self.training else []

    def for_one_process(self, only_by_hand: bool) -> Shortening:
        """Its epoch is to have as many batches as a rank's. A copy's loaders are given those in any case."""
        own = next(filter(None, self.training), [])
        divided = (each for each in own if not each.stream and (each.turn == BY_HAND or not only_by_hand))
        shares = {each.label: -(-each.shown // each.readers) for each in divided}
        return replace(self, lengths=self.lengths | shares, training=[own], alone=True)


def evaluated(length: int, unit: int) -> int:
    """The short length of a set that does not train. One that would not even be halved stays whole."""
    short = -(-LEAST_SAMPLES // unit) * unit + length % unit if unit else length
    return short if short <= length // 2 else length
