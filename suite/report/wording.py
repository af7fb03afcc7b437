"""What every report says of a verdict, as plain text."""

from __future__ import annotations

import re
from collections import Counter

from suite.baseline import MOVED, RECORDED, Absence
from suite.checks import step_time
from suite.verdict import ADVISORY, WAIVABLE, CaseVerdict, Finding, Outcome, Verdict

COLUMNS = "case", "result", "correct", "changed", "step time", "memory", "loss gap"
_CONTROL = re.compile(
    r"\x1b\[[0-9;]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)
_TALLIED: dict[Outcome, str] = {
    "fail": "failed",
    "error": "could not be judged",
    "unsupported": "unsupported",
    "pass": "passed",
}


def clean(text: str) -> str:
    """Without what would steer a terminal or break XML."""
    return _CONTROL.sub("", text)


def line(text: str) -> str:
    """On one line too, so that a name cannot pose as a line of the report."""
    return " ".join(clean(text).split())


def summary(verdict: Verdict) -> str:
    counts = Counter(case.status for case in verdict.cases)
    tally = ", ".join(f"{counts[status]} {word}" for status, word in _TALLIED.items() if counts[status])
    return f"{verdict.status.upper()}: {tally or 'no cases'}"


def row(case: CaseVerdict) -> list[str]:
    gap = "-" if case.loss_gap is None else f"{case.loss_gap:.0e}"
    briefs = _brief(case, "drift"), _brief(case, "straggler", "step_time"), _brief(case, "memory")
    return [line(case.title), case.status, _correct(case), *briefs, gap]


def _correct(case: CaseVerdict) -> str:
    findings = [finding for finding in case.findings if finding.check not in ADVISORY]
    if failed := next((finding for finding in findings if finding.status == "fail"), None):
        return f"no: {failed.check}"
    if any(finding.status == "inconclusive" for finding in findings):
        return "inconclusive"
    errors = [f.observed for f in findings if f.check in ("gradients", "reduction") and f.observed is not None]
    if errors and errors[0]:
        return f"yes ({errors[0]:.0e})"
    return "yes" if findings else "-"


def _brief(case: CaseVerdict, *checks: str) -> str:
    """Of the first of these checks that has something to say."""
    return next((found.brief for found in map(case.finding, checks) if found and found.brief), "-")


def headlines(case: CaseVerdict) -> list[Finding]:
    """One for each cause. After the first fault in correctness, the others and any drift are its effects."""
    failures = [finding for finding in case.findings if finding.status == "fail"]
    wrong = [finding for finding in failures if finding.check not in ADVISORY]
    firsts = {finding.check: finding for finding in reversed(failures) if finding.check in ADVISORY}
    return wrong[:1] + [finding for check, finding in reversed(firsts.items()) if not (wrong and check == "drift")]


def where(finding: Finding) -> str:
    parts = {"step": finding.step, "rank": finding.rank, "tensor": finding.tensor}
    return ", ".join([finding.check, *(f"{name} {value}" for name, value in parts.items() if value is not None)])


def figures(finding: Finding) -> str:
    if finding.limit is None:
        return ""
    observed = "not finite" if finding.observed is None else f"{finding.observed:.3g}"
    return f"observed {observed}, limit {finding.limit:.3g}"


def effects(case: CaseVerdict) -> str:
    """What else failed, in one line."""
    heads = headlines(case)
    if not heads:
        return ""
    first, failures = heads[0], [finding for finding in case.findings if finding.status == "fail"]
    alongside = {each.tensor for each in failures if (each.check, each.step) == (first.check, first.step)}
    more = len(alongside - {None, first.tensor})
    parts = [f"{more} more tensor{'s' * (more > 1)} at that step"] if more else []
    named = {head.check for head in heads}
    parts += dict.fromkeys(each.check for each in failures if each.check not in named)
    return f"Also failing: {'; '.join(parts)}." if parts else ""


def moved(case: CaseVerdict) -> bool:
    """Whether the change under review brings the case's baseline with it."""
    return case.baseline is not None and case.baseline.note == MOVED


def remarks(case: CaseVerdict) -> list[str]:
    """What a reader should know even of a case that passed."""
    lines = list(case.notes)
    if origin := case.baseline:
        lines.append(origin.note)
        if origin.reason and (moved(case) or any(each.check in WAIVABLE for each in headlines(case))):
            lines.append(f"Baseline: {origin.name}, promoted by {origin.by}: {origin.reason}")
    lines += [_remark(case, finding) for finding in case.findings]
    if case.shims:
        lines.append(f"Shims: {', '.join(case.shims)}.")
    return [line(each) for each in lines if each]


def _remark(case: CaseVerdict, finding: Finding) -> str:
    match finding.check, finding.status:
        case "step_time", "inconclusive" if not moved(case):
            # The table has the ratio, and what is left is often the same for every case.
            return f"step_time is undecided: {step_time.why_undecided(finding)}"
        case "step_time", "inconclusive" | "pass":
            telling = moved(case)
        case "drift", "skipped":
            telling = case.status == "pass" and RECORDED not in case.notes and finding.message != Absence.why
        case check, status:
            telling = (check, status) == ("drift", "inconclusive")
    return f"{finding.check}: {finding.message}" if telling else ""


def shared_remarks(cases: list[CaseVerdict], total: int) -> list[str]:
    """Each remark once, with the cases that it is about unless that is all `total` of them."""
    about: dict[str, list[str]] = {}
    for case in cases:
        for remark in remarks(case):
            about.setdefault(remark, []).append(line(case.title))

    def subject(titles: list[str]) -> str:
        return ", ".join(titles) if len(titles) <= 3 else f"{len(titles)} cases"

    return [remark if len(titles) == total else f"{subject(titles)}: {remark}" for remark, titles in about.items()]


def explanation(case: CaseVerdict) -> list[str]:
    """Why a case did not pass, without its log."""
    lines = [case.reason]
    for finding in headlines(case):
        lines += [f"{where(finding)}: {finding.message}", figures(finding)]
    return [line(each) for each in [*lines, effects(case)] if each]


def log(case: CaseVerdict) -> str:
    return clean(next((finding.log for finding in case.findings if finding.log), ""))
