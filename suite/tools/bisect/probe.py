"""One probe: a real `suite run` in a process of its own, and what it says of the symptom that a search follows."""

from __future__ import annotations

import contextlib
import os
import re
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from suite.report import wording
from suite.runtime.launch import interrupt
from suite.schema import storage
from suite.schema.verdict import ADVISORY, CaseVerdict, Finding, Verdict

POLL = 0.1
MAIN = "import sys; sys.path[:] = filter(None, sys.path); from suite.cli.main import main; main()"
"""Not `-m suite`, under which a checkout of the suite in the working directory would be the harness."""


@dataclass(frozen=True)
class Probe:
    """Where and how one candidate is run against the good one."""

    workdir: Path
    arguments: list[str]
    environment: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Unjudged:
    status: int
    why: str


def run(probe: Probe, overrides: list[str], store: str, out: Path) -> CaseVerdict | Unjudged:
    # A baseline file would take the good version's place, and one probe's checkpoint would reach the next.
    fixed = ["baseline.dir=null", "baseline.missing=ignore", "discard_writes=true", f"out={out}"]
    command = [sys.executable, "-c", MAIN, "run", *probe.arguments, *overrides, *fixed]
    environment = os.environ | probe.environment | {"MLFLOW_TRACKING_URI": store}
    status, errors = _wait(command, probe.workdir, environment)
    if status == 2 or not (out / "verdict.json").exists():
        complaint = errors.rpartition("suite: ")[2].strip()
        return Unjudged(status, complaint or f"`suite run` ended with status {status}")
    verdict = storage.load(out / "verdict.json", Verdict)
    if status not in (0, 1):
        return Unjudged(status, " ".join([verdict.cases[0].reason, *verdict.problems[:1]]).strip())
    return verdict.cases[0]


def _wait(command: list[str], workdir: Path, environment: dict[str, str]) -> tuple[int, str]:
    interrupt.check()
    quiet, errors = subprocess.DEVNULL, None
    with subprocess.Popen(
        command, cwd=workdir, env=environment, stdin=quiet, stdout=quiet, stderr=subprocess.PIPE
    ) as process:
        while errors is None and not interrupt.reason():
            with contextlib.suppress(subprocess.TimeoutExpired):
                errors = process.communicate(timeout=POLL)[1]
        if errors is None:
            process.terminate()  # once: it stops its ranks, and marks its run as killed
            errors = process.communicate()[1]
    interrupt.check()
    return process.returncode, errors.decode(errors="replace")


Mark = Literal["good", "bad", "skip"]

KINDS = {"completion": "broken", "drift": "changed", "step_time": "slower", "straggler": "lagging", "memory": "bigger"}
"""By check. A failure of any other is WRONG."""
WRONG = "wrong"
TIMED = {"slower", "lagging"}
_CAUSE = re.compile(r"\b\w*(?:Error|Exception)\b|\bSIG[A-Z]+\b")


@dataclass(frozen=True)
class Answer:
    mark: Mark
    why: str = ""
    case: CaseVerdict | None = None


@dataclass(frozen=True)
class Symptom:
    kind: str
    cause: str = ""
    """What a broken case died of, which tells its crash from an unrelated one."""

    @classmethod
    def of(cls, finding: Finding) -> Symptom:
        cause = _CAUSE.search(finding.message) if finding.check == "completion" else None
        return cls(KINDS.get(finding.check, WRONG), cause[0] if cause else "")

    def answer(self, case: CaseVerdict) -> Answer:
        """`good` takes evidence: a case that was never checked for this symptom is skipped."""
        check = next((check for check in ADVISORY if KINDS[check] == self.kind), None)
        fault = next((each for each in wording.headlines(case) if each.correctness), None)
        if fault and Symptom.of(fault) == self:
            return Answer("bad", describe(fault), case)
        if fault:
            return Answer("skip", f"it fails in another way: {describe(fault)}", case)
        if check is None:
            undecided = [each for each in case.findings if each.status == "inconclusive" and each.correctness]
            return Answer("skip", describe(undecided[0]), case) if undecided else Answer("good", "correct", case)
        if why := uncompared(case):
            return Answer("skip", why, case)
        finding = case.finding(check)
        assert finding, "every check leaves a finding"
        marks: dict[str, Mark] = {"fail": "bad", "pass": "good"}
        return Answer(marks.get(finding.status, "skip"), describe(finding), case)


def symptoms(case: CaseVerdict) -> list[Symptom]:
    """The ways in which a case fails, causes only, the gravest first."""
    order = list(KINDS)
    causes = sorted(wording.headlines(case), key=lambda each: order.index(each.check) if each.check in ADVISORY else 0)
    return [Symptom.of(each) for each in causes if each.correctness or not uncompared(case)]


def uncompared(case: CaseVerdict) -> str:
    """Why the case was not compared with the good version. The gate falls back on a promoted run; a search must not."""
    if case.baseline is None:
        drift = case.finding("drift")
        return drift.message if drift else case.reason
    return "" if case.baseline.source == "version" else "the good version lacks the case, or did not finish it"


def describe(finding: Finding) -> str:
    return f"{finding.check}: {finding.message}"
