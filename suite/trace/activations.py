"""What went into and came out of every sublayer of one process, in one step."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from suite.callers import Line
from suite.trace.marginals import Marginals
from suite.trace.mesh import Position


@dataclass
class Crossing:
    """The tensors that enter a call, or those that leave it."""

    time: int = 0
    """In nanoseconds by the wall clock, which puts a cause on one rank before its effect on another."""
    values: list[Marginals] = field(default_factory=list)
    gradients: dict[int, Marginals] = field(default_factory=dict)
    """By position, for those that take a gradient. It is zero if none came."""


@dataclass
class Call:
    layer: str
    """Its name in the one-rank model, where the model's own is empty."""
    parent: int | None
    """The number of the call that it was made from."""
    called: Line | None = None
    inputs: Crossing = field(default_factory=Crossing)
    outputs: Crossing = field(default_factory=Crossing)
    buffers: dict[str, Marginals] = field(default_factory=dict)
    """The layer's own, as the call left them."""
    backward: int | None = None
    """When the first backward pass through it, or through any call within the same outermost one, began."""
    trains: bool = True
    """False within an outermost call that is made without gradients, such as an evaluation."""


class Operator(NamedTuple):
    """What one operator gave: its outputs or, later, the gradient of one of its inputs."""

    name: str
    number: int
    """Among the step's calls of operators."""
    called: Line | None
    shapes: tuple[tuple[int, ...], ...]
    """Of its inputs."""
    backward: bool
    slot: int | None = None
    """For a gradient, of which of the inputs that take one."""
    values: Sequence[Marginals] = ()
    spoils: bool = False
    """It made a NaN or an infinity that its inputs did not hold."""
    layer: str | None = None
    """The innermost one that it was called in."""


@dataclass(frozen=True)
class Excerpt:
    """One operator's call, as Python, with what it was given."""

    call: str
    inputs: dict[str, tuple[str, bool]]
    """By its name in the call, each tensor's type, and whether its gradient is wanted."""
    amp: str
    """The arguments of `auto_cast`, if that was on."""
    arrays: bytes
    """An `.npz` file of the inputs and, as `upstream`, the output's gradient."""


@dataclass(frozen=True)
class Sublayer:
    kind: str
    """The name of its class."""
    defined: Line | None = None
    constructed: Line | None = None


@dataclass(frozen=True)
class Recording:
    step: int
    position: Position
    calls: list[Call]
    """In the order in which they began."""
    sublayers: dict[str, Sublayer] = field(default_factory=dict)
    weights: dict[str, Marginals] = field(default_factory=dict)
    """As the step found them."""
    gradients: dict[str, Marginals] = field(default_factory=dict)
    """The weights', from this process's backward passes alone."""
    loss_scale: float = 1.0
    precision: str | None = None
    """A half precision, if any tensor had it."""
    complete: bool = True
    """False if the step had more calls than there was room for."""
    sources: dict[str, str] = field(default_factory=dict)
    """The text of the files that its lines are in."""
    operators: list[Operator] = field(default_factory=list)
    """In the order in which they gave their results, if they were watched."""
    aliases: dict[str, str] = field(default_factory=dict)
    """Of a script's copy: its name for each of the ranks' tensors."""
