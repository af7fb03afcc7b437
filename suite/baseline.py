"""What a run is compared with. This class is the shape of a baseline file."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from suite.case import fingerprint
from suite.record import Trace
from suite.verdict import Origin

RECORDED = "Recorded as the baseline."
MOVED = "This change moves the baseline."
"""The note on the origin of a baseline file that the other version lacks, or has in another form."""


@dataclass(frozen=True)
class Absence:
    """Why a case has no baseline."""

    why: str = "there is no baseline"
    new: bool = False
    """The other version lacks the case, so no baseline is owed."""

    @classmethod
    def in_other(cls, cause: object) -> Absence:
        return cls(f"the case is new: in the other version, {cause}", new=True)


@dataclass(frozen=True)
class Slowdown:
    """A paired slowdown that was accepted by promoting the run that showed it."""

    ratio: float
    against: str | None


@dataclass(frozen=True)
class Baseline:
    format: int
    settings: dict[str, Any]
    origin: Origin
    paddle: str
    hardware: str
    peak_memory: int
    growth: float
    """Bytes per step."""
    step_time: float
    """The verified launch's fastest step. That launch shares its cores with the reference, so this is still high."""
    launches: list[float] = field(default_factory=list)
    """Step times of timed launches, if the run made any."""
    slowdown: Slowdown | None = None
    waived: list[str] = field(default_factory=list)
    """The checks that the run failed, and that promoting it accepted."""
    trace: Trace = Trace()

    @property
    def key(self) -> str:
        return fingerprint(self.settings)
