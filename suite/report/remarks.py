"""What a reader should know even of a case that passed, as plain text."""

from __future__ import annotations

from collections.abc import Callable

from suite.checks import step_time
from suite.checks.common import grouped
from suite.report import wording
from suite.schema.baseline import MOVED, RECORDED
from suite.schema.record import Absence
from suite.schema.verdict import ADVISORY, CaseVerdict, Finding, Verdict

MOST_NAMED = 5
"""Of the files that a case wrote. report.html lists the rest."""


def warnings(verdict: Verdict) -> list[str]:
    """How the change weakens the gate itself. They stand right under the verdict."""
    lost = [f"Lost: {title}. The other version has this case, and this one does not." for title in verdict.lost]
    return [*_lines(lost), *shared(verdict.cases, lambda case: _lines(case.warnings))]


def of(case: CaseVerdict) -> list[str]:
    return [*major(case), *minor(case)]


def major(case: CaseVerdict) -> list[str]:
    """Those that make a pass mean less, which no report folds away."""
    lines = [*(_not_run(case) if wording.partly_checked(case) else []), *(_usual(case) if _moved(case) else [])]
    return _lines([case.followed.text if case.followed else "", *lines])


def minor(case: CaseVerdict) -> list[str]:
    return _lines([*([] if wording.partly_checked(case) else _not_run(case)), *([] if _moved(case) else _usual(case))])


def shared(cases: list[CaseVerdict], remarks: Callable[[CaseVerdict], list[str]]) -> list[str]:
    """Each remark once, with the cases that it is about unless that is all of them."""
    about: dict[str, list[str]] = {}
    for case in cases:
        for remark in remarks(case):
            about.setdefault(remark, []).append(wording.line(case.title))

    def subject(titles: list[str]) -> str:
        return ", ".join(titles) if len(titles) <= 3 else f"{len(titles)} cases"

    return [text if len(titles) == len(cases) else f"{subject(titles)}: {text}" for text, titles in about.items()]


def _lines(texts: list[str]) -> list[str]:
    return list(dict.fromkeys(wording.line(text) for text in texts if text))


def _moved(case: CaseVerdict) -> bool:
    """Whether the change under review brings the case's baseline with it."""
    return case.baseline is not None and case.baseline.note == MOVED


def _not_run(case: CaseVerdict) -> list[str]:
    return [
        f"{_listed(checks)} did not run{', as `accept` allows' if checks[0] in case.accepted else ''}: {why}"
        for why, checks in grouped(case.unchecked, case.unchecked.__getitem__).items()
    ]


def _listed(words: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))


def _usual(case: CaseVerdict) -> list[str]:
    lines = list(case.notes)
    if origin := case.baseline:
        lines.append(origin.note)
        if origin.reason and (_moved(case) or any(each.check in ADVISORY for each in wording.headlines(case))):
            lines.append(f"Baseline: {origin.name}, promoted by {origin.by}: {origin.reason}")
    lines += [_undecided(case, finding) for finding in case.findings]
    lines.append(_written(case))
    if case.shims:
        lines.append(f"Shims: {', '.join(case.shims)}.")
    return lines


def _written(case: CaseVerdict) -> str:
    def some(paths: list[str]) -> str:
        return _listed([*paths[:MOST_NAMED], f"{len(paths) - MOST_NAMED} more"] if len(paths) > MOST_NAMED else paths)

    made, gone = [path for path in case.written if path not in case.deleted], case.deleted
    if not case.writes_discarded:
        return " ".join(f"{verb} {some(paths)}." for verb, paths in [("Wrote", made), ("Deleted", gone)] if paths)
    parts = [f"{what} {some(paths)}" for what, paths in [("its writes to", made), ("its deletion of", gone)] if paths]
    return f"Threw away {'; and '.join(parts)}." if parts else ""


def _undecided(case: CaseVerdict, finding: Finding) -> str:
    match finding.check, finding.status:
        case "step_time", "inconclusive" if not _moved(case):
            # The table has the ratio, and what is left is often the same for every case.
            return f"step_time is undecided: {step_time.why_undecided(finding)}"
        case "step_time", "inconclusive" | "pass":
            telling = _moved(case)
        case "evaluation", "pass":
            telling = True
        case "drift", "skipped":
            telling = case.status == "pass" and RECORDED not in case.notes and finding.message != Absence.why
        case check, status:
            telling = (check, status) == ("drift", "inconclusive") and case.status == "pass"
    return f"{finding.check}: {finding.message}" if telling else ""
