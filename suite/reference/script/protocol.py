"""What the reference and a copy of the script say to each other, in the order of a step."""

from __future__ import annotations

from dataclasses import dataclass, field

from suite.schema.record import Cause, Note
from suite.trace.activations import Recording
from suite.trace.arrays import Array, Named, Tensors
from suite.trace.steps import CallSite, Evaluated, ForwardPass, Intake, LoadedBatch, LoaderId, ProgramRun, Snapshot

ARGUMENTS = "Give it arguments with which it trains on one rank, as model.reference_args"


class CannotRepeatError(Exception):
    """The script alone does not take the run's step. Its text completes "inconclusive: "."""

    by_machine = False
    """The script is not the cause: its copy was given too little room or time."""
    log = ""
    cause: Cause = ""


class UnjoinedError(CannotRepeatError):
    cause = "unjoined"


@dataclass(frozen=True)
class Feed:
    """To a copy: one step's data."""

    rank: int
    """The one whose place it takes, of `world`."""
    world: int
    loaders: list[LoaderId]
    """Rank 0's, whose way through the script a copy takes."""
    batches: dict[LoaderId, list[list[LoadedBatch] | None]]
    """Each as the parts to be joined: one shard's or, for a global batch, all shards'. None ends an epoch."""
    intakes: dict[CallSite, list[Intake]]
    forwards: list[ForwardPass]
    """For a global batch, the shards' joined, and with no random state."""
    in_stages: bool
    """The ranks form a pipeline, so the copy's passes are not theirs."""
    unexchanged: list[bool]
    loss_scale: float
    overflow: bool
    draws: tuple[Snapshot, int | None] | None = None
    """The ranks' random draws and the shard, where one rank's generator cannot give them."""
    first_outputs: list[Array | None] = field(default_factory=list)
    """Each shard's, for a global batch."""
    sizes: list[int] = field(default_factory=list)
    """How many samples each shard gave its model, for a global batch."""
    carried: Named = field(default_factory=dict)
    """What another copy had carried over to this step."""
    runs: list[list[list[ProgramRun]]] = field(default_factory=list)
    """A static script's, by run, shard and rank."""
    numbers: frozenset[str] = frozenset()
    """What it feeds every rank's program alike, and is a single number."""
    evaluated: list[Named] = field(default_factory=list)
    """For each set of weights that the ranks evaluated before the step, those that are not the step's own."""
    evaluating: frozenset[CallSite] = frozenset()
    """Where that evaluation took in its data. A copy evaluates all of its own."""
    last: bool = False
    """No step follows the evaluation."""


@dataclass(frozen=True)
class Shapes:
    """From a copy, at its first forward pass: what it holds, in its order."""

    trained: dict[str, tuple[int, ...]]
    others: dict[str, tuple[int, ...]]
    large: frozenset[str] = frozenset()
    """Those that it will ask for by `Holding`."""
    optimizers: int = 1


@dataclass(frozen=True)
class Anchor:
    """The answer: the run's tensors, by the copy's names."""

    start: Named
    with_gradients: frozenset[str] = frozenset()
    """The weights for which the run has any. Only for the copy that takes the step itself, and reports."""
    old: Named = field(default_factory=dict)
    """The weights that differ from `start` when the update begins. Like the rest, only for a copy that repeats it."""
    gradients: Named | None = None
    clipped: Named = field(default_factory=dict)
    rates: dict[str, float] = field(default_factory=dict)
    synchronised: frozenset[str] = frozenset()
    """The tensors of the layers that are `SyncBatchNorm` on the ranks."""
    alone: bool = False
    """There is no other copy to exchange gradients with."""
    reports: bool = False
    """Whether this copy's gradients are wanted. After the exchange, every copy has the same."""


@dataclass(frozen=True)
class Holding:
    """From a copy: the digests of its large tensors. It is sent, singly, those of the run's that are others."""

    digests: dict[str, str]


@dataclass(frozen=True)
class Own:
    """From a copy, after a backward pass. It is sent, singly, the mean over all copies, as a rank would be.

    A large gradient comes as a sketch. The first answer is the names of those that are wanted whole.
    """

    gradients: Named


@dataclass(frozen=True)
class Received:
    """From a copy that reports: the gradients that an optimizer of its is given. Sketches are as in `Own`."""

    gradients: Named


@dataclass
class Repeated:
    """From a copy, when its step ends."""

    loss: float | None = None
    clipped: Named = field(default_factory=dict)
    buffers: Named = field(default_factory=dict)
    weights: Named = field(default_factory=dict)
    state: Tensors = field(default_factory=dict)
    rates: dict[str, float] = field(default_factory=dict)
    schedules: dict[str, int] = field(default_factory=dict)
    carried: Named = field(default_factory=dict)
    """What it had carried over to this step."""
    rounds: float = 1.0
    """How many times it went through the step's batches. Alone, a script may accumulate more of them."""
    rewound: bool = False
    """Each of those rounds began from the run's buffers."""
    of_first_shard: set[str] = field(default_factory=set)
    """The buffers that only the first shard of a global batch has moved."""
    doubt: str = ""
    """Why it may rightly give other numbers than the ranks did."""
    counters: dict[str, int] = field(default_factory=dict)
    altered: bool = False
    """Its model was not given what the rank's was, for all that it was handed."""
    drew: bool = False
    """It drew random numbers that were not the run's."""
    notes: list[Note] = field(default_factory=list)
    evaluated: Evaluated = field(default_factory=Evaluated)
    recording: Recording | None = None
    """Of its sublayers, in a step that is watched."""
