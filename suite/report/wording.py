"""What every report says of a verdict, as plain text."""

from __future__ import annotations

import itertools
import re
from collections import Counter

from suite.checks.common import count
from suite.schema.verdict import ADVISORY, CaseVerdict, Finding, Outcome, Verdict

COLUMNS = "case", "result", "correct", "changed", "step time", "memory", "loss gap"
OCCASIONAL = frozenset({"buffers", "reduction", "replicas", "evaluation", "resume"})
"""Checks that many cases give nothing to do, or that `gradients` covers. Skipping any other makes a pass partial."""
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
    return f"{verdict.status.upper()}: {tally(verdict)}"


def tally(verdict: Verdict) -> str:
    counts = Counter(case.status for case in verdict.cases)
    return ", ".join(f"{counts[status]} {word}" for status, word in _TALLIED.items() if counts[status]) or "no cases"


def key(cases: list[CaseVerdict]) -> str:
    """What the table's bare numbers are."""
    error = "The number under correct is the worst relative error of a gradient."
    gap = "The loss gap is the largest difference from the loss of one process that trains alone. No check judges it."
    shown = any(_correct(case).startswith("yes (") for case in cases), any(case.loss_gap is not None for case in cases)
    return " ".join(itertools.compress([error, gap], shown))


def row(case: CaseVerdict) -> list[str]:
    gap = "-" if case.loss_gap is None else f"{case.loss_gap:.0e}"
    briefs = _brief(case, "drift"), _brief(case, "straggler", "step_time"), _brief(case, "memory")
    return [line(case.title), case.status, _correct(case), *briefs, gap]


def _correct(case: CaseVerdict) -> str:
    findings = [finding for finding in case.findings if finding.correctness]
    if failed := next((finding for finding in findings if finding.status == "fail"), None):
        return f"no: {failed.check}"
    if any(finding.status == "inconclusive" and finding.check not in case.accepted for finding in findings):
        return "inconclusive"
    if partly_checked(case):
        return f"partly: {count(len(case.unchecked), 'check')} not run"
    errors = [f.observed for f in findings if f.check in ("gradients", "reduction") and f.observed is not None]
    if errors and errors[0]:
        return f"yes ({errors[0]:.0e})"
    return "yes" if findings else "-"


def partly_checked(case: CaseVerdict) -> bool:
    skipped = {each.check for each in case.findings if each.status == "skipped"} & OCCASIONAL
    return not skipped.issuperset(case.unchecked)


def _brief(case: CaseVerdict, *checks: str) -> str:
    """Of the first of these checks that has something to say."""
    return next((found.brief for found in map(case.finding, checks) if found and found.brief), "-")


def red(cases: list[CaseVerdict]) -> list[CaseVerdict]:
    return [case for status in ("fail", "error") for case in cases if case.status == status]


def headlines(case: CaseVerdict) -> list[Finding]:
    """One for each cause. After the first fault in correctness, the others and any drift are its effects."""
    wrong = [finding for finding in case.failures if finding.correctness]
    firsts = {finding.check: finding for finding in reversed(case.failures) if finding.check in ADVISORY}
    return wrong[:1] + [finding for check, finding in reversed(firsts.items()) if not (wrong and check == "drift")]


def where(finding: Finding) -> str:
    parts = {"step": finding.step, "rank": finding.rank, "tensor": finding.tensor}
    return ", ".join([finding.check, *(f"{name} {value}" for name, value in parts.items() if value is not None)])


def figures(finding: Finding) -> str:
    """The observed value and its limit, with what they are."""
    if finding.limit is None:
        return ""
    measure, unit, factor = "relative error", "", 1.0
    match finding.check:
        case "memory" if finding.brief == "grows":
            measure, unit, factor = "growth at each step", " MiB", 2.0**-20
        case "memory":
            measure, unit, factor = "peak memory", " MiB", 2.0**-20
        case "step_time":
            measure, unit = "step time over the baseline's", "x"
        case "straggler":
            measure, unit, factor = "time spent waiting", "%", 100
        case "drift":
            measure = "relative change" if finding.tensor else "change in the loss"

    def amount(value: float | None) -> str:
        if value is None:
            return "not finite"
        return f"{value * factor:,.0f}{unit}" if 1000 <= value * factor < 1e6 else f"{value * factor:.3g}{unit}"

    return f"{finding.measure or measure} {amount(finding.observed)}, limit {amount(finding.limit)}"


def effects(case: CaseVerdict) -> str:
    """What else failed, in one line."""
    heads = headlines(case)
    if not heads:
        return ""
    first, failures = heads[0], case.failures
    alongside = {each.tensor for each in failures if (each.check, each.step) == (first.check, first.step)}
    more = len(alongside - {None, first.tensor})
    parts = [f"{count(more, 'more tensor')} at that step"] if more else []
    named = {head.check for head in heads}
    parts += dict.fromkeys(each.check for each in failures if each.check not in named)
    return f"Also failing: {'; '.join(parts)}." if parts else ""


def explanation(case: CaseVerdict) -> list[str]:
    """Why a case did not pass, without its log."""
    lines = [case.reason]
    for finding in headlines(case):
        lines += [f"{where(finding)}: {finding.message}", figures(finding)]
    return [line(each) for each in [*lines, *site(case), effects(case), *case.remedy] if each]


def site(case: CaseVerdict) -> list[str]:
    """Where the difference begins, in the step and in the code."""
    found = next((each for each in case.findings if each.site or each.layer is not None), None)
    if found is None:
        return []
    at = found.site
    if at is None:
        return [f"First layer that differs: {found.layer or 'the model itself'}."]
    if found.layer is None:
        agree = "Every layer agrees, forward and backward, so the fault is in the exchange or the update."
        said = [at.evidence or agree, at.called and f"The model is called at {at.called}."]
    else:
        kind = f" ({at.layer_class})" if at.layer_class else ""
        when = "in its initial weights" if at.phase == "weights" else f"in the {at.phase} pass"
        lines = [at.defined and f"defined at {at.defined}", at.called and f"called at {at.called}"]
        first = f"First layer that differs: {found.layer or 'the model itself'}{kind}, {when}."
        said = [first, ", ".join(filter(None, lines)), at.evidence]
    only = "Training is identical, so this is of an evaluation." if at.evaluation else ""
    operator = at.operator_evidence and f"First operator: {at.operator_evidence}"
    script = at.script and f"A script that shows it with Paddle alone: {at.script}"
    return list(filter(None, [only, *said, operator, script]))


def changes(case: CaseVerdict) -> str:
    """The lines of that layer's file that differ from the other version's."""
    return clean(next((each.site.changes for each in case.findings if each.site), "")).rstrip()


def log(case: CaseVerdict) -> str:
    return trimmed_log(clean(next((finding.log for finding in case.findings if finding.log), "")))


_TRACEBACK = re.compile(
    r"(?P<chained>(?:another exception occurred|following exception):\n\n)?^Traceback \(most recent call last\):", re.M
)
_START_UP = re.compile(r"^(?:FLAGS\(name=|=+( Modified FLAGS detected =+)?$|I\d{4} [\d:.]+ +\d+ \S+\] ).*\n?", re.M)


def trimmed_log(log: str) -> str:
    """From the traceback that ended the rank, if there is one, and never with Paddle's start-up lines."""
    starts = [found.start() for found in _TRACEBACK.finditer(log) if not found["chained"]]
    return (log[starts[-1] :] if starts else _START_UP.sub("", log) or log).rstrip()
