"""What a run is compared with. This class is the shape of a baseline file."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from suite.schema.case import fingerprint
from suite.schema.habits import Habit
from suite.schema.record import Scatter, Trace
from suite.schema.verdict import Origin, Reach

RECORDED = "Recorded as the baseline."
MOVED = "This change moves the baseline."
"""The note on the origin of a baseline file that the other version lacks, or has in another form."""


@dataclass(frozen=True)
class Slowdown:
    """A paired slowdown that was accepted by promoting the run that showed it."""

    ratio: float
    against: str | None


class Total(NamedTuple):
    """All packed tensors of one kind at one step."""

    step: int
    norm: float
    grain: float
    """To what their projections are rounded, relative to each one's norm."""
    digest: str
    """Of their summaries before rounding."""


@dataclass(frozen=True)
class Table:
    """Tensors that have summaries of the same kinds at the same steps, each as one line of text."""

    kinds: list[str]
    steps: list[int]
    tensors: dict[str, str]


@dataclass(frozen=True)
class Packed:
    """Summaries that are too many to list as numbers."""

    resolution: float
    """To what the logarithms of norms are rounded."""
    totals: dict[str, list[Total]]
    tables: list[Table]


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
    lags: list[float] = field(default_factory=list)
    """By rank, the seconds of a step for which the others waited for it, if that is known."""
    slowdown: Slowdown | None = None
    waived: list[str] = field(default_factory=list)
    """The checks that the run failed, and that promoting it accepted."""
    limits: dict[str, Any] = field(default_factory=dict)
    """The policy under which the run was promoted, by config key."""
    forked: bool | None = None
    """Whether its ranks were forks, whose resident size leaves out the import of Paddle."""
    lighter_by: int = 0
    """Bytes by which the suite's own part of its peak memory was less than today's."""
    repeatable: bool | None = None
    """Whether another launch of the same code gave the same bits, if that is known."""
    spread: dict[str, list[Scatter]] = field(default_factory=dict)
    single_losses: list[float] = field(default_factory=list)
    """The perturbed runs' mean losses, from which an identical run takes its loss gap."""
    habits: list[Habit] = field(default_factory=list)
    """Those of which the run was warned."""
    trace: Trace = Trace()
    packed: Packed | None = None
    reach: Reach | None = None
    miniature: Baseline | None = None
    """Of a script's launch with short data sets, if that finished."""

    @property
    def key(self) -> str:
        return fingerprint(self.settings)
