"""What the controller and its workers say to each other. No NumPy object is in it: the two may differ in version."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from suite.schema.case import Case
from suite.schema.record import Comparison, Setup
from suite.trace.channel import Address
from suite.trace.mesh import Position

Role = Literal["rank", "reference", "perturbed", "mirrored", "inspector", "copy", "helper", "updater"]
REPEATING: tuple[Role, ...] = "reference", "perturbed", "mirrored", "copy", "helper", "updater"
"""The roles that run where `verify.device` says."""
Mode = Literal["verified", "saving", "resumed", "timed", "profiled", "trial"]
WORKER_VARIABLE = "SUITE_WORKER"
STREAMING = 1_000_000
"""The stage of a rank that waits for the reference."""


@dataclass(frozen=True)
class Items:
    """Real data: `count` rows of bytes of one shape, each with a label."""

    shape: tuple[int, ...]
    content: bytes
    labels: tuple[int, ...]


@dataclass(frozen=True)
class Pool:
    kind: Literal["pixels", "text"]
    train: Items
    test: Items


@dataclass(frozen=True)
class Hello:
    role: Role
    rank: int
    node: int
    pid: int
    log: bool = False
    """The rest of this connection is the worker's raw output."""


@dataclass(frozen=True)
class Leg:
    """How far a script goes in a launch for `resume`: it is stopped after this update, or the first of this step."""

    update: float = math.inf
    step: float = math.inf
    records: bool = False
    """Its batches and random state."""
    cues: tuple[dict[str, int], ...] = ()
    """By rank and track, where the recording that it is given begins to play."""


@dataclass(frozen=True)
class Task:
    case: Case
    setup: Setup = Setup()
    pool: Pool | None = None
    mode: Mode = "verified"
    reference: Address | None = None
    checkpoint: bytes | None = None
    """For a script, which loads its own, the unbroken launch's batches and random state."""
    leg: Leg | None = None
    caches: bool = False
    """The model writes files when it is built or draws samples."""
    watched: tuple[int, ...] = ()
    """The steps in which every sublayer is recorded."""
    operators: bool = False
    """Every operator is recorded in those steps too."""
    excerpt: tuple[int, int, bool] | None = None
    """The rank and number of an operator whose call is to be written out, and whether with its backward pass."""
    spreads_updates: bool = False
    """Each node checks the updates of its own share of the weights."""
    takes_turns: bool = False
    """The reference keeps the whole trace, and leaves the devices alone until the ranks have gone."""
    offloads: bool = False
    """A process that holds the whole model keeps its large tensors on the host."""
    assumption: str = ""
    """The one that a trial of the device is to try, in place of its usual ones."""

    perturbation: int = 0
    """If not zero, the seed from which the ranks are made to round differently."""
    stirred: bool = False
    """A script's ranks round differently, by so little that only tensors which consist of rounding show it."""

    @property
    def is_long(self) -> bool:
        """Whether the ranks report each step as a `Tick`, and only the case's detailed steps in full."""
        return self.case.is_long and self.mode == "verified" and not (self.watched or self.setup.shortening)

    @property
    def verifying(self) -> bool:
        """Whether tensors are captured, from kernels and dropout masks that can be repeated."""
        return self.mode in ("verified", "saving", "resumed")


@dataclass(frozen=True)
class Inspected:
    """What can be known of a case without training it."""

    setup: Setup = Setup()
    input_shape: tuple[int, ...] = ()
    unsupported: str = ""
    refused: str = ""
    small: bool = False
    """Its model and batch are known to take little memory."""
    workload: bool = False
    """Any process can build its model and optimizer, and update some of the weights without the rest."""


@dataclass(frozen=True)
class Progress:
    """A sign of life. Of ranks that hang, the one with the lowest position is the one that the others wait for."""

    step: int
    stage: int


@dataclass(frozen=True)
class WentOn:
    """A script's rank holds exchanged gradients, and at this line goes on without an update."""

    step: int
    line: str
    surely: bool = True
    """False if it may yet make the update."""


@dataclass(frozen=True)
class Digests:
    step: int
    position: Position
    tensors: dict[tuple[str, str], tuple[str | None, str]]
    """By kind and name: the part that the rank holds, or None if no other rank need match it, and its digest."""
    folded: bool = False
    """Some were large enough to be folded before they were hashed."""
    drew: bool = False
    """The rank recorded random draws for the reference."""


class Tick(NamedTuple):
    """One step of a long run on one rank."""

    step: int
    ended: float
    """By the rank's wall clock."""
    seconds: float
    loss: float | None
    terms: int
    overflow: bool
    numbers: dict[str, tuple[float, ...]]
    """Sketches of its learning rates, and of what a script evaluated, logged or saved."""


@dataclass(frozen=True)
class Checked:
    """What a rank holds after a late step of a long run. Its digests follow."""

    step: int
    peak: int
    held: int
    non_finite: tuple[tuple[str, str], ...]
    sketches: dict[str, tuple[float, ...]]


@dataclass(frozen=True)
class Afterwards:
    """Sketches of what a script did after the last step of a long run."""

    numbers: dict[str, tuple[float, ...]]


@dataclass(frozen=True)
class Compared:
    step: int | None
    comparisons: list[Comparison]
    sketches: dict[str, tuple[float, ...]] = field(default_factory=dict)
    streamed: int = 0


@dataclass(frozen=True)
class PerturbedStep:
    step: int
    losses: list[float]
    """By data-parallel shard; empty where shards have no loss of their own."""
    mean_loss: float
    sketches: dict[str, tuple[float, ...]]
    overflow: bool = False
    costly: bool = False
    """Its run trains by itself, and is worth ending early."""


@dataclass(frozen=True)
class Tried:
    """A collective in one dtype or, with no dtype, an assumption or a part of the virtual device's conformance test."""

    name: str
    dtype: str | None
    answer: str


@dataclass(frozen=True)
class Assumed:
    """Something that the suite takes an accelerator to do, and how many ranks it takes to try that."""

    name: str
    claim: str
    ranks: int


@dataclass(frozen=True)
class Patched:
    targets: dict[str, list[str]]


@dataclass(frozen=True)
class Called:
    shim: str


@dataclass(frozen=True)
class Summon:
    """From the reference: start this many copies of the script, or helpers, and have them call this address."""

    address: Address
    count: int
    beside: tuple[int, ...] = ()
    """For each, the rank beside which it runs. Otherwise all are on the first node."""
    role: Role = "copy"


@dataclass(frozen=True)
class Inquiry:
    """From the reference: what became of the copies that were to call this address? A Failure answers, or None."""

    address: Address
    overdue: bool
    """If none has ended, they have hung."""


@dataclass(frozen=True)
class Save:
    """What a script saved between two updates, by file and key. A file's name has `#` for each number."""

    tensors: dict[tuple[str, str], str] = field(default_factory=dict)
    numbers: dict[tuple[str, str], float] = field(default_factory=dict)
    names: dict[str, tuple[int, ...]] = field(default_factory=dict)
    """The numbers in each file's name."""


Marks = dict[tuple[str, str], str]
"""Digests, by kind and name."""


@dataclass(frozen=True)
class Marked:
    """What a script held as an update began, or as it ended, and what it had saved since the last."""

    step: int
    marks: Marks
    saved: Save = field(default_factory=Save)
    taken: dict[str, int] = field(default_factory=dict)
    """How many batches so far, by track."""
    ended: bool = False


@dataclass(frozen=True)
class Lost:
    """The kind and name of each tensor that a rank loaded, and that is not as the other layout held it."""

    tensors: list[tuple[str, str]]


@dataclass(frozen=True)
class Checkpoint:
    content: bytes


@dataclass(frozen=True)
class Turn:
    """From a timed rank, that it is ready for a step. To it, or to a reference that waits, that it may go on."""


@dataclass(frozen=True)
class Ended:
    error: str = ""
    secondary: bool = False
    """The error only says that a peer went away."""
    unsupported: str = ""
    """What the device lacks, if that is the cause."""
    wanting: Literal["", "memory", "disk"] = ""
    """What the machine had too little of, through no fault of the code under test."""
    tensor: str | None = None


@dataclass(frozen=True)
class Discovery:
    """A request to find the training that a command starts."""

    case: Case
    line: str
    sandbox: Any
    folder: Path
    """For what the command prepares, and for the answer."""
    patience: float


@dataclass(frozen=True)
class Process:
    """One that a command started. Only of an interpreter is more known than its arguments."""

    argv: tuple[str, ...]
    python: str = ""
    directory: str = ""
    variables: dict[str, str] = field(default_factory=dict)
    """Those that the command set."""


@dataclass(frozen=True)
class Sighting:
    started: list[Process]
    training: Process | None
    """Paddle's launcher, or a script that began to train."""
    status: int | None
    """The command's, if it ended by itself."""
    prepared: str = ""
    removed: tuple[str, ...] = ()
