"""Plain facts about what a script does on one rank, and the habits that `suite/checks/habits.py` finds in them."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Fact:
    step: int
    line: str
    """The user's, as `train.py:12`."""


@dataclass(frozen=True)
class EvalMode(Fact):
    """From this update on, layers that the mode changes are trained in eval mode. The line put them there."""

    what: str
    """What eval mode stops: `dropout`, `batch norm` or other `noise`."""
    whole: bool
    """No part of the network is in train mode."""
    was_training: bool
    """They were in train mode for the update before."""
    evaluated: bool
    """Since that line, they were called without gradients."""
    frozen: bool
    """Most of the network's weights are not trained."""


@dataclass(frozen=True)
class NormPass(Fact):
    """A forward pass that moved batch norm's statistics, and that no backward pass went through."""

    updates: int
    """That its network had been given."""
    traversal: int | None
    """The one between two of whose batches it lay."""


@dataclass(frozen=True)
class Overwrite(Fact):
    """The line wrote to weights between two of their updates."""

    updates: int
    changed: float
    """The share of the optimizer's weights that the next update did not find as the last had left them."""


@dataclass(frozen=True)
class Accumulation(Fact):
    """An update whose every loss the line divided by the same whole number."""

    divisor: int
    passes: int


@dataclass(frozen=True)
class FileWrite(Fact):
    file: str


@dataclass(frozen=True)
class Shuffle(Fact):
    state: str
    """A digest of its generator's, beforehand."""
    size: int
    sampling: int
    """If a loader's sampler made it, the length of that loader's data set."""


@dataclass(frozen=True)
class Noise(Fact):
    """Random numbers that a step was trained with."""

    digest: str
    per_sample: bool
    """They were drawn for the rank's own samples. Otherwise, they are all that a forward pass drew, as for dropout."""


@dataclass(frozen=True)
class Fetch:
    """How a loader read the samples of one batch."""

    worker: int = 0
    drawn: dict[int, str] = field(default_factory=dict)
    """Each generator that they drew from and did not seed, with a digest of its state beforehand."""
    line: str = ""
    """Of the data set."""
    samples: tuple[str, ...] = ()
    """Digests of each, if several workers read a stream."""
    shuffles: tuple[Shuffle, ...] = ()


@dataclass
class Traversal:
    """Once through a loader."""

    step: int
    line: str
    source: str
    """Tells its data set from others."""
    length: int
    indices: list[int] = field(default_factory=list)
    fetches: list[Fetch] = field(default_factory=list)
    """Both of its first few batches."""
    trains: bool = False
    """A backward pass came between two of its batches, or between one and its end."""


@dataclass
class Conduct:
    """Of each kind, the first few hundred."""

    local_rank: int = 0
    optimizers: int = 0
    eval_modes: list[EvalMode] = field(default_factory=list)
    norm_passes: list[NormPass] = field(default_factory=list)
    overwrites: list[Overwrite] = field(default_factory=list)
    accumulations: list[Accumulation] = field(default_factory=list)
    writes: list[FileWrite] = field(default_factory=list)
    shuffles: list[Shuffle] = field(default_factory=list)
    noises: list[Noise] = field(default_factory=list)
    traversals: list[Traversal] = field(default_factory=list)
    code: dict[str, str] = field(default_factory=dict)
    """A digest of each line's text."""


@dataclass(frozen=True)
class Habit:
    """What a baseline keeps of a warning, to know it again when lines and steps have moved."""

    kind: str
    file: str
    code: str
