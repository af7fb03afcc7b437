"""What every report says of a verdict, as plain text."""

from __future__ import annotations

import re
from collections import Counter

from suite.verdict import ADVISORY, CaseVerdict, Finding, Verdict

COLUMNS = "case", "result", "correct", "changed", "step time", "memory", "loss gap"
_CONTROL = re.compile(r"\x1b\[[0-9;]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


def clean(text: str) -> str:
    """Without what would steer a terminal or break XML."""
    return _CONTROL.sub("", text)


def summary(verdict: Verdict) -> str:
    counts = Counter(case.status for case in verdict.cases)
    words = {"fail": "failed", "error": "could not be judged", "unsupported": "unsupported", "pass": "passed"}
    tally = ", ".join(f"{counts[status]} {word}" for status, word in words.items() if counts[status])  # type: ignore[index]
    return f"{verdict.status.upper()}: {tally or 'no cases'}"


def row(case: CaseVerdict) -> list[str]:
    gap = "-" if case.loss_gap is None else f"{case.loss_gap:.0e}"
    return [case.title, case.status, _correct(case), _changed(case), _step_time(case), _memory(case), gap]


def _correct(case: CaseVerdict) -> str:
    findings = [finding for finding in case.findings if finding.check not in ADVISORY]
    if failed := next((finding for finding in findings if finding.status == "fail"), None):
        return f"no: {failed.check}"
    if any(finding.status == "inconclusive" for finding in findings):
        return "inconclusive"
    errors = [f.observed for f in findings if f.check in ("gradients", "reduction") and f.observed is not None]
    return "-" if not findings else f"yes ({errors[0]:.0e})" if errors and errors[0] else "yes"


def _changed(case: CaseVerdict) -> str:
    finding = case.finding("drift")
    answer = finding and re.match("identical|rounding only|changed|the case is new", finding.message)
    if answer:
        return answer[0].removeprefix("the case is ")
    if finding and finding.status == "inconclusive":
        return "not repeatable"
    return "no baseline" if finding and "baseline" in finding.message else "-"


def _step_time(case: CaseVerdict) -> str:
    finding, straggler = case.finding("step_time"), case.finding("straggler")
    if straggler and straggler.status == "fail":
        return f"rank {straggler.rank} lags"
    if finding is None or finding.observed is None:
        return "-"
    return f"{finding.observed:.2f}x" + {"fail": " slower", "inconclusive": " undecided"}.get(finding.status, "")


def _memory(case: CaseVerdict) -> str:
    finding = case.finding("memory")
    size = finding and re.match(r"peak (\d+ MiB)", finding.message)
    if finding and finding.status == "fail":
        return f"{size[1]}, bigger" if size else "grows"
    return size[1] if size else "-"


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
    return f"observed {'infinite' if finding.observed is None else format(finding.observed, '.3g')}, limit {finding.limit:.3g}"


def effects(case: CaseVerdict) -> str:
    """What else failed, in one line."""
    heads = headlines(case)
    rest = [finding for finding in case.findings if finding.status == "fail" and finding not in heads]
    tensors = (
        {f.tensor for f in rest if (f.check, f.step) == (heads[0].check, heads[0].step)} - {None, heads[0].tensor}
        if heads
        else set()
    )
    checks = [check for check in dict.fromkeys(f.check for f in rest) if check not in {head.check for head in heads}]
    parts = [f"{len(tensors)} more tensor{'s' * (len(tensors) > 1)} at that step"] if tensors else []
    return f"Also failing: {'; '.join(parts + checks)}." if parts or checks else ""


def remarks(case: CaseVerdict) -> list[str]:
    """What a reader should know even of a case that passed."""
    lines = list(case.notes)
    if origin := case.baseline:
        moved = origin.note.startswith("This change") or any(f.status == "fail" for f in case.findings)
        why = f"Baseline: {origin.name}, promoted by {origin.by}: {origin.reason}" if origin.reason and moved else ""
        lines += filter(None, [origin.note, why])
    for finding in case.findings:
        undecided = finding.status == "inconclusive" and finding.check in ("drift", "step_time")
        absent = finding.check == "drift" and re.match("no baseline matches|the case is new|the other", finding.message)
        if undecided or (absent and case.status == "pass"):
            lines.append(f"{finding.check}: {finding.message}")
    return lines + ([f"Shims: {', '.join(case.shims)}."] if case.shims else [])


def explanation(case: CaseVerdict) -> list[str]:
    """Why a case did not pass, without its log."""
    lines = [case.reason] if case.reason else []
    for finding in headlines(case):
        lines += [f"{where(finding)}: {finding.message}", *filter(None, [figures(finding)])]
    return [clean(line) for line in [*lines, effects(case)] if line]


def log(case: CaseVerdict) -> str:
    return clean(next((finding.log for finding in case.findings if finding.log), None) or "")
