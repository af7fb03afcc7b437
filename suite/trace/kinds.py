"""What a tensor is, and what it is called."""

from __future__ import annotations

import enum
from typing import NamedTuple


class Kind(enum.Enum):
    WEIGHT = "weight"
    BUFFER = "buffer"
    """Saved with the weights, and not trained: batch norm's running statistics, or a frozen weight."""
    GRADIENT = "gradient"
    """As the optimizer receives it, before it clips."""
    CLIPPED_GRADIENT = "clipped gradient"
    """Reported only where it is clipped in half precision, which no other process would round alike."""
    OWN_GRADIENT = "own gradient"
    """A rank's, before the ranks exchange theirs."""
    REDUCED_GRADIENT = "reduced gradient"
    """Right after that exchange."""
    STATE = "optimizer state"
    LEARNING_RATE = "learning rate"
    START = "start"
    """Any tensor of a script's layers, as its step's forward pass found it."""
    EVALUATED = "evaluated"
    """The same, as an evaluation before that found it. The slot counts the sets of weights that were evaluated."""
    OUTPUT = "output"
    """Of the evaluation that follows training."""


class Key(NamedTuple):
    kind: Kind
    name: str
    """That of the weight in the one-rank model."""
    slot: str = ""
    """For optimizer state, which piece of it: `moment1`, say."""
    old: bool = False
    """Read just before the update, and not at the end of the step."""

    @property
    def is_moment(self) -> bool:
        """Any optimizer state but a master weight."""
        return self.slot not in ("", MASTER)

    @property
    def label(self) -> str:
        """What records and reports call its kind."""
        return ("old " if self.old else "") + (self.slot or self.kind.value)


LEARNING_RATE = Key(Kind.LEARNING_RATE, "")
MASTER = "master weight"
"""The slot of optimizer state that holds the float32 copy of a half-precision weight."""
