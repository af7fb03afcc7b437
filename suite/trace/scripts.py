"""What a script's step holds beyond its tensors."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any


@dataclass
class ScriptStep:
    recipes: list[Any] = field(default_factory=list)
    """The step of each of its optimizers, where it could be written down."""
