"""One step of a trace: as a rank reports it, with its random draws and a script's inputs, and with all ranks."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import numpy as np

from suite.trace import spill
from suite.trace.arrays import Array, Named, Tensors
from suite.trace.arriving import Arriving
from suite.trace.kinds import Key, Kind
from suite.trace.mesh import Position
from suite.trace.placements import Placements, assemble
from suite.trace.reported import Reported

OUTSIDE = -1
"""The chunk of a draw that was made outside any pipeline's forward pass."""


@dataclass(frozen=True)
class Draw:
    kernel: str
    shape: tuple[int, ...]
    dtype: str
    """NumPy's name for it. `bool` is a mask, packed eight to a byte, and `state` is that of the generator."""
    content: bytes
    micro_batch: int = 0
    chunk: int = OUTSIDE
    cut: int | None = None
    """The axis of which the rank has a slice, where its program has said so."""

    @classmethod
    def of(cls, kernel: str, values: Array, micro_batch: int = 0, chunk: int = OUTSIDE) -> Draw:
        content = np.packbits(values) if values.dtype == bool else values
        return cls(kernel, values.shape, values.dtype.name, content.tobytes(), micro_batch, chunk)

    def values(self) -> Array:
        if self.dtype != "bool":
            return np.frombuffer(self.content, self.dtype).reshape(self.shape)
        bits = np.unpackbits(np.frombuffer(self.content, np.uint8), count=math.prod(self.shape))
        return bits.astype(bool).reshape(self.shape)


class LoaderId(NamedTuple):
    """The same in every process that runs the script, as far as it goes the same way."""

    site: str
    """The lines that first iterated over the loader."""
    number: int
    """Among the loaders of that site; -1 for the queues through which threads bring it batches."""


Route = Literal["seed", "array", "rows", "number", "draw", "labels"]


class CallSite(NamedTuple):
    """Where a script takes something in beside its loaders."""

    route: Route
    lines: tuple[str, ...]
    """Those that led to the call, the nearest first."""


@dataclass(frozen=True)
class Intake:
    values: Array
    generators: bytes = b""
    """The random generators' state at the call."""
    rows: Array | None = None
    """For a part of a tensor: which of its `length` rows."""
    length: int = 0
    withheld: bool = False
    """A copy keeps its own values."""


@dataclass(frozen=True)
class LoadedBatch:
    """Pickled, since it may hold objects of the script's own classes."""

    content: bytes
    indices: tuple[int, ...] | None
    """What the sampler gave; None for an iterable data set."""
    samples: bytes | None
    """What a collate function of the script's own was given."""
    generators: bytes
    """The random generators' state when the script received it."""
    data_set: str = ""
    """A fingerprint: the same indices of the same data set are the same samples."""
    length: int = 0
    epoch: int = 0
    seed: int | None = None
    """That of the collate function's random numbers, in a launch whose ranks draw those alike."""


@dataclass(frozen=True)
class ForwardPass:
    generators: bytes
    inputs: list[Array] | None
    """Kept for the first pass after a batch."""


@dataclass(frozen=True)
class ProgramRun:
    """What went into one run of a static program on one rank."""

    fed: Named
    masks: list[Array]
    """Dropout's, in the program's order."""
    generators: bytes
    stage: int = 0
    unused: set[str] = field(default_factory=set)
    """What was fed, and never read."""


@dataclass
class Evaluated:
    """What one process evaluated and reported since the last step."""

    numbers: list[Reported] = field(default_factory=list)
    aside: list[Reported] = field(default_factory=list)
    """The measures that it printed outside any evaluation."""
    rows: list[Array] = field(default_factory=list)
    """For each model that it called, a number that stands for its output for each sample."""
    batches: int = 0
    """In how many passes the first gave them."""
    collectives: set[str] = field(default_factory=set)
    weights: int = 0
    """How many sets of them it evaluated."""
    trained: frozenset[str] = frozenset()
    sites: frozenset[CallSite] = frozenset()
    """Those that only the evaluation went through. There, a copy keeps its own data."""


@dataclass
class ScriptStep:
    runs: list[ProgramRun] = field(default_factory=list)
    """Of a static script. The last one updated."""
    wire: str | None = None
    """`fp16`, if its gradients are exchanged in that."""
    recipes: list[Any] = field(default_factory=list)
    """The step of each of its optimizers, where it could be written down."""
    all_written: bool = True
    loaders: list[LoaderId] = field(default_factory=list)
    """All so far, in the order of their first use."""
    batches: dict[LoaderId, list[LoadedBatch | None]] = field(default_factory=dict)
    """Of every loader that has fed training. None is the end of an epoch."""
    intakes: dict[CallSite, list[Intake]] = field(default_factory=dict)
    forwards: list[ForwardPass] = field(default_factory=list)
    samples: int = 0
    """How many its first forward pass was given."""
    unexchanged: list[bool] = field(default_factory=list)
    """For each backward pass, whether it kept its gradients to itself, as under `no_sync`."""
    counters: dict[str, int] = field(default_factory=dict)
    """In a miniature, the script's own count of its epochs."""
    takes_share: bool = False
    """It feeds its model only some of each batch, as when it takes its rank's share by hand."""
    collective: str = ""
    """One that the model or its loss called, with its file and line."""
    crossing: str = ""
    """One that the script called anywhere before this step's last backward pass, in this step or an earlier one."""
    synchronised: frozenset[str] = frozenset()
    """The tensors of the model's `SyncBatchNorm` layers."""
    first_output: Array | None = None
    """What the model gave for the step's first sample."""
    precision: str | None = None
    """`fp16` or `bf16`, if the script computes in one."""
    schedules: dict[str, int] = field(default_factory=dict)
    """By optimizer, how often its schedule has moved."""
    obstacle: str = ""
    """Why no copy can take this step."""
    observed: dict[str, tuple[float, ...]] = field(default_factory=dict)
    """Sketches of what it did beside training, by the label that `drift` knows each by."""
    evaluated: Evaluated = field(default_factory=Evaluated)


Sparse = dict[str, tuple[list[int], Array]]
"""Sparse gradients as row numbers, which may repeat, and rows."""


class Examined(NamedTuple):
    """What a rank keeps of a large tensor that is about to change."""

    digest: str
    finite: bool
    sketch: Array | None = None
    """All that the reference is to see of it. Without one, the reference has the tensor already, or no use for it."""


@dataclass
class Local:
    """The tensors that one rank holds."""

    arrays: dict[Key, Any] = field(default_factory=dict)
    """Each an array or a `Examined`."""
    placements: dict[Key, Placements] = field(default_factory=dict)
    """Of those that are not whole."""

    def add(self, key: Key, array: Array | Examined, placements: Placements = ()) -> None:
        self.arrays[key] = array if isinstance(array, Examined) else spill.kept(array)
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
    """One rank's report of one step; of the evaluation, if `step` is None."""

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
    foreseeable: frozenset[str] = frozenset()
    """The digests of large tensors that the reference will work out for itself, if they are right."""

    def only(self, wanted: Callable[[Key], bool]) -> RankStep:
        return replace(self, tensors={key: held for key, held in self.tensors.items() if wanted(key)})


@dataclass(frozen=True)
class Snapshot:
    """Every rank's report of one step, with the arrays by digest."""

    ranks: list[RankStep]
    arrays: dict[str, Array]

    @property
    def received(self) -> int:
        """Bytes that travelled."""
        return self.arrays.received if isinstance(self.arrays, Arriving) else 0

    def recognised(self, array: Array) -> Array:
        """Values of the reference's own, for keeping. If a rank holds the same bits, it need not send them."""
        return self.arrays.recognised(array) if isinstance(self.arrays, Arriving) else spill.copied(array)

    def complete(self) -> None:
        """Fetch what has not been recognised, and let the ranks go on."""
        if isinstance(self.arrays, Arriving):
            self.arrays.complete()

    @property
    def step(self) -> int | None:
        return self.ranks[0].step

    def forget(self, spent: Callable[[Key], bool]) -> None:
        """Let go of these tensors' arrays, unless others have the same bits."""
        held = [(key, each.digest) for rank in self.ranks for key, each in rank.tensors.items()]
        for digest in {digest for _, digest in held} - {digest for key, digest in held if not spent(key)}:
            self.arrays.pop(digest, None)

    def holders(self, key: Key) -> Iterator[tuple[int, Held]]:
        return ((number, rank.tensors[key]) for number, rank in enumerate(self.ranks) if key in rank.tensors)

    def of(self, rank: int, key: Key) -> Array:
        return self.arrays[self.ranks[rank].tensors[key].digest]

    def at_update(self) -> Snapshot:
        """What a script's ranks held as their update began."""
        old = [{key._replace(old=False): held for key, held in rank.tensors.items() if key.old} for rank in self.ranks]
        return replace(self, ranks=[replace(rank, tensors=each) for rank, each in zip(self.ranks, old, strict=True)])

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
