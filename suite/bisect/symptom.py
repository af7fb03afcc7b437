"""The one way of failing that a search follows, and what a probe says about it."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Literal

from suite.report import wording
from suite.verdict import ADVISORY, CaseVerdict, Finding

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
        fault = next((each for each in wording.headlines(case) if each.check not in ADVISORY), None)
        if fault and Symptom.of(fault) == self:
            return Answer("bad", describe(fault), case)
        if fault:
            return Answer("skip", f"it fails in another way: {describe(fault)}", case)
        if check is None:
            undecided = [each for each in case.findings if each.status == "inconclusive" and each.check not in ADVISORY]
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
    return [Symptom.of(each) for each in causes if each.check not in ADVISORY or not uncompared(case)]


def uncompared(case: CaseVerdict) -> str:
    """Why the case was not compared with the good version. The gate falls back on a promoted run; a search must not."""
    if case.baseline is None:
        drift = case.finding("drift")
        return drift.message if drift else case.reason
    return "" if case.baseline.source == "version" else "the good version lacks the case, or did not finish it"


def describe(finding: Finding) -> str:
    return f"{finding.check}: {finding.message}"
