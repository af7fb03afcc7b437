"""Where in a step, and where in the code, a difference begins."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

Phase = Literal["data", "weights", "forward", "loss", "backward", "exchange or update"]


@dataclass(frozen=True)
class Site:
    phase: Phase
    layer_class: str = ""
    defined: str = ""
    """As `FILE:LINE`, like `called`. For a class of Paddle's, the line that constructs the layer."""
    called: str = ""
    changes: str = ""
    """The lines of that file that differ from the other version's, as a unified diff."""
    evidence: str = ""
    """What was seen there, as a sentence."""
