"""Findings and the verdict that every report is made from. These classes are the shape of `verdict.json`."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Literal

from suite.schema.case import Case
from suite.trace.site import Site

Status = Literal["pass", "fail", "inconclusive", "skipped"]
Outcome = Literal["pass", "fail", "error", "unsupported"]

ADVISORY = frozenset({"drift", "step_time", "memory", "straggler"})
"""Checks of change and cost, whose failures promoting a run accepts. All others judge correctness, and a case cannot
pass while one is inconclusive."""
CHECKS = (
    *("completion", "data", "finite", "loss", "reduction", "gradients", "buffers", "update", "replicas", "inference"),
    *("evaluation", "rewrite", "resume", *sorted(ADVISORY)),
)
RUN_ID = "RUN_ID"
"""Stands in a remedy's commands until the store has given the run its ID."""


@dataclass(frozen=True)
class Finding:
    check: str
    status: Status
    message: str
    step: int | None = None
    rank: int | None = None
    tensor: str | None = None
    observed: float | None = None
    limit: float | None = None
    interval: tuple[float, float] | None = None
    log: str | None = None
    brief: str = ""
    """A word or two for a table's cell."""
    measure: str = ""
    """What `observed` and `limit` are, as in "change in the loss", where the check's name does not settle it."""
    layer: str | None = None
    """The first sublayer that differs, by its name in the one-rank model. The case's first failure carries it."""
    site: Site | None = None
    miniature: bool = False
    """It was found in a script's miniature, whose steps and epochs `step` and `epoch` then count, from 0."""
    epoch: int | None = None

    @property
    def correctness(self) -> bool:
        return self.check not in ADVISORY


@dataclass(frozen=True)
class Origin:
    """Which baseline served, and why it is the baseline."""

    source: Literal["file", "version", "run"]
    name: str
    commit: str | None = None
    run_id: str | None = None
    reason: str = ""
    by: str = ""
    note: str = ""
    started: float | None = None
    """When its run began, in seconds since 1970."""


@dataclass(frozen=True)
class Reach:
    """How far a script's job was followed: in its miniature if it had one, and else in the verified launch."""

    epochs: int
    evaluations: int
    saves: int
    miniature: bool = False
    whole: bool = False
    """The miniature took its steps, or the script ended by itself."""
    repeated: bool = False
    """Its copies repeated them all."""
    text: str = ""


@dataclass(frozen=True)
class CaseVerdict:
    model: str
    strategy: str
    world_size: int
    device: str
    status: Outcome
    command: str
    """Reproduces the case."""
    run_id: str | None = None
    reason: str = ""
    findings: list[Finding] = field(default_factory=list)
    variant: str = ""
    """The overrides that tell it from the sweep's other cases."""
    notes: list[str] = field(default_factory=list)
    shims: list[str] = field(default_factory=list)
    baseline: Origin | None = None
    loss_gap: float | None = None
    """The largest gap in mean loss from one free-running process: the figure that Paddle's harness judges by."""
    link: str | None = None
    written: list[str] = field(default_factory=list)
    """The first 200 files that the verified launch wrote or removed. Those outside the repository have full paths."""
    deleted: list[str] = field(default_factory=list)
    """The first 200 that it removed."""
    writes_discarded: bool = False
    unchecked: dict[str, str] = field(default_factory=dict)
    """The checks of correctness that did not run, each with the reason."""
    warnings: list[str] = field(default_factory=list)
    """What makes a pass mean less, such as a limit that was loosened. Reports put these right under the verdict."""
    accepted: list[str] = field(default_factory=list)
    """The inconclusive checks that `accept` names."""
    remedy: list[str] = field(default_factory=list)
    """How to get a blocked case through on purpose: sentences that end in a colon, each with its lines to type."""
    followed: Reach | None = None

    @classmethod
    def of(cls, case: Case) -> CaseVerdict:
        """Of a case that has not been judged."""
        return cls(case.model.name, case.strategy.name, case.world_size, case.device, "error", "")

    def stored_as(self, run_id: str | None) -> CaseVerdict:
        remedy = [line.replace(self.run_id or RUN_ID, run_id or RUN_ID) for line in self.remedy]
        return replace(self, run_id=run_id, remedy=remedy)

    @property
    def title(self) -> str:
        return f"{self.model} {self.strategy} x{self.world_size} {self.variant}".rstrip()

    @property
    def failures(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.status == "fail"]

    def finding(self, check: str) -> Finding | None:
        """The most important finding of a check."""
        return next((finding for finding in self.findings if finding.check == check), None)


@dataclass(frozen=True)
class Verdict:
    status: Literal["pass", "fail", "error"]
    cases: list[CaseVerdict]
    problems: list[str] = field(default_factory=list)
    """What kept the sweep as a whole from being judged or stored."""
    run_id: str | None = None
    format: int = 1
    lost: list[str] = field(default_factory=list)
    """The titles of the cases that the other version has, and this one does not."""

    @classmethod
    def of(cls, cases: list[CaseVerdict], problems: list[str], run_id: str | None = None) -> Verdict:
        outcomes = {case.status for case in cases}
        if outcomes == {"unsupported"}:
            problems = [*problems, "No case is supported here, so nothing was checked."]
        if "fail" in outcomes:
            return cls("fail", cases, problems, run_id)
        passed = "pass" in outcomes and "error" not in outcomes and not problems
        return cls("pass" if passed else "error", cases, problems, run_id)

    @property
    def exit_status(self) -> int:
        return {"pass": 0, "fail": 1, "error": 3}[self.status]
