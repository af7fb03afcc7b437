"""Where in a step, and where in the code, a difference begins."""

from __future__ import annotations

from dataclasses import dataclass, field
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
    evaluation: bool = False
    """It was seen in an evaluation, and training agrees."""
    operator: str | None = None
    """Paddle's name for the first one that differs. Where the two versions' calls part, the candidate's."""
    operator_shapes: list[list[int]] = field(default_factory=list)
    operator_called: str = ""
    operator_evidence: str = ""
    script: str = ""
    """The path of a script that shows how two builds differ in that operator."""
