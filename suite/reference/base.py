"""What every reference is given."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from suite.capture.sublayers import SublayerTap
from suite.schema.case import Case
from suite.schema.evaluation import Evaluation
from suite.schema.messages import PerturbedStep
from suite.schema.record import Failure, Note, Setup
from suite.trace.channel import Address

if TYPE_CHECKING:
    from suite.checks.limits import Tolerance
    from suite.reference.model.helpers import Branches
    from suite.reference.model.updaters import Updaters

PASSES = "loss", "gradients", "buffers"
"""The checks of the forward and backward passes."""


@dataclass(frozen=True)
class Connections:
    case: Case
    setup: Setup
    tolerance: Tolerance
    """Says whether a step is worth more passes. Only the checks turn a distance into a finding."""
    alive: Callable[[], None]
    """Tells the controller that slow work is going on."""
    note: Callable[[Note], None]
    summon: Callable[[Address, int], None]
    """Has this many copies of a script started, which then call the address."""
    inquire: Callable[[Address, bool], Failure | None]
    """What has become of those copies, if the controller knows of anything; or, once they are overdue, in any case."""
    perturbed_step: Callable[[PerturbedStep], None] = lambda step: None
    sublayers: SublayerTap | None = None
    """Set when a red step is repeated to find the first layer that differs."""
    branches: Callable[[], Branches] | None = None
    """Starts, once, the processes that replay shards side by side."""
    updaters: Updaters | None = None
    """The processes that check updates on the other nodes."""
    evaluated: Callable[[Evaluation], None] = lambda evaluation: None
