"""What a script's step holds beyond its tensors: all that a copy of the script needs to take the same step."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from suite.trace.arrays import Array


class LoaderId(NamedTuple):
    """The same in every process that runs the script, as far as it goes the same way."""

    site: str
    """The lines that first iterated over the loader."""
    number: int
    """Among the loaders of that site."""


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


@dataclass(frozen=True)
class ForwardPass:
    generators: bytes
    inputs: list[Array] | None
    """Kept for the first pass after a batch."""


@dataclass
class ScriptStep:
    recipes: list[Any] = field(default_factory=list)
    """The step of each of its optimizers, where it could be written down."""
    all_written: bool = True
    loaders: list[LoaderId] = field(default_factory=list)
    """All so far, in the order of their first use."""
    batches: dict[LoaderId, list[LoadedBatch | None]] = field(default_factory=dict)
    """Of every loader that has fed training. None is the end of an epoch."""
    forwards: list[ForwardPass] = field(default_factory=list)
    unexchanged: list[bool] = field(default_factory=list)
    """For each backward pass, whether it kept its gradients to itself, as under `no_sync`."""
    takes_share: bool = False
    """It feeds its model only some of each batch, as when it takes its rank's share by hand."""
    collective: str = ""
    """One that the model or its loss called, with its file and line."""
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
