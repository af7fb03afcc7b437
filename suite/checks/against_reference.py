"""Checks against the reference: loss, gradients, reduction, buffers, update and inference."""

from __future__ import annotations

import math
from dataclasses import replace

from suite.checks import limits
from suite.checks.common import count, ranks, thinned
from suite.schema.record import Comparison, Effect, Note, Record
from suite.schema.verdict import Finding, Status

EVERY = {"gradient": "every gradient", "reduced gradient": "every gradient", "update": "every weight's update"}
WIDE = {"fp32": "float32", "fp64": "float64"}
MULTIPLE = "times the reference"
"""What the reference's hint says of a tensor that is a multiple of its own."""


Limited = list[tuple[Comparison, float]]
"""Each with its limit."""


def shared_factor(record: Record, check: str, step: int | None) -> str | None:
    """As in `every gradient is 0.50 times the reference`."""
    alike = [each for each in record.comparisons if (each.check, each.step) == (check, step) and each.kind in EVERY]
    real = [each for each in alike if not limits.is_noise(each) and (each.norm or each.distance)]
    lead = next((each for each in real if MULTIPLE in each.hint), None)
    if lead is None or len(real) < 2 or not all(_agrees(each, lead) for each in real):
        return None
    return f"{EVERY[lead.kind]} {lead.hint}"


def _agrees(comparison: Comparison, lead: Comparison) -> bool:
    """The hint on a single number gives its value, and no factor."""
    as_far = math.isclose(limits.error(comparison), limits.error(lead), rel_tol=0.01)
    return comparison.hint == lead.hint or (comparison.size == 1 and as_far)


def check(record: Record, name: str) -> list[Finding]:
    # A run that was held to a stricter policy has measured more than its own asks for.
    asked = range(record.case.verified_steps)
    comparisons = [each for each in record.comparisons if each.check == name and (each.step or 0) in asked]
    if not _applies(record, name):
        return []
    if reason := _why_skipped(record, name, comparisons):
        return [Finding(name, "skipped", reason)]
    tolerance, note = limits.Tolerance.of(record), record.noted(Effect.UNVERIFIED, name)
    limited, wrong, proven = _sifted(record, comparisons, tolerance, note)
    if proven:
        proven.sort(key=lambda pair: (pair[0].kind != "learning rate", pair[0].kind != "update"))
        first, *others = thinned([_finding(c, limit, "fail", _wrong(record, c)) for c, limit in proven])
        return [_headline(record, first), *others]
    if note and note.step in asked:
        return [_unverified(record, name, note, wrong)]
    steps = 1 if name == "inference" else min(record.compared_steps, len(asked))
    if not comparisons or record.compared_steps < record.case.verified_steps:
        message = f"the reference repeated {record.compared_steps} of {count(record.case.verified_steps, 'step')}"
        message = message if record.compared_steps < len(asked) else "no rank reported any"
        return [Finding(name, "inconclusive", f"{message}: {record.failure.message}" if record.failure else message)]
    if not limited:
        return [Finding(name, "inconclusive", "the loss gives no tensor a gradient, so a fault could not show")]
    widest, limit = max(limited, key=lambda pair: pair[1])
    if any(tolerance.is_doubtful(each) for each, _ in limited) and (decided := _when_wider(record, widest, limit)):
        return decided
    scope = "after training" if name == "inference" else f"over {count(steps, 'step')}"
    return [_finding(*limited[0], "pass", f"worst error {limits.error(limited[0][0]):.1e} {scope}")]


def _sifted(
    record: Record, comparisons: list[Comparison], tolerance: limits.Tolerance, note: Note | None
) -> tuple[Limited, Limited, Limited]:
    """Those that are not noise, the worst first; those past their limits; and of these, those before `note` holds."""
    real = sorted((each for each in comparisons if not limits.is_noise(each)), key=limits.error, reverse=True)
    limited = [(each, tolerance.limit(each)) for each in real]
    wrong = [(each, limit) for each, limit in limited if limits.error(each) > limit]
    return limited, wrong, [pair for pair in wrong if not note or _step(record, pair[0]) < note.step]


def _when_wider(record: Record, widest: Comparison, rounding: float) -> list[Finding]:
    """Held to float32's limits, since a model may do some of its work in float32 whatever the case's precision."""
    tolerance, wider = limits.Tolerance("fp32", record.setup.arithmetic), record.wider
    where, note = f"in {WIDE[wider.precision]}", wider.obstacle
    limited, wrong, proven = _sifted(record, [c for c in wider.comparisons if c.check == widest.check], tolerance, note)
    if proven:
        return thinned([_finding(c, limit, "fail", f"{where}, {_wrong(record, c)}") for c, limit in proven])
    if note and wrong:
        return [_unverified(record, widest.check, replace(note, text=f"{where}, {note.text}"), wrong)]
    if limited and not note and max(limit for _, limit in limited) < limits.BLIND:
        message = (
            f"worst error {limits.error(limited[0][0]):.1e} over {count(record.compared_steps, 'step')}, repeated "
            f"{where} because rounding could hide an error of {rounding:.1%}"
        )
        return [_finding(*limited[0], "pass", message)]
    if rounding < limits.BLIND:
        return []
    message = f"rounding alone may move the {_subject(widest)} by {rounding:.0%}"
    if obstacle := note.why if note else "" if limited else record.stopped:
        message += f", and the case could not be repeated {where}: {obstacle}"
    return [_finding(widest, rounding, "inconclusive", message)]


def _applies(record: Record, name: str) -> bool:
    if name == "reduction":
        return record.setup.traits.script
    return name != "inference" or record.setup.traits.evaluates


def _why_skipped(record: Record, name: str, comparisons: list[Comparison]) -> str | None:
    if "none" in (record.setup.reference.mode, record.case.verify.reference):
        return "the case has no reference"
    if comparisons:
        return None
    if note := record.noted(Effect.NOT_APPLICABLE, name):
        return note.text
    if name == "buffers" and record.compared_steps and not record.noted(Effect.UNVERIFIED, name):
        return "the model has no buffers"
    return None


def _step(record: Record, comparison: Comparison) -> int:
    return record.case.steps if comparison.step is None else comparison.step


def _unverified(record: Record, name: str, note: Note, wrong: Limited) -> Finding:
    """A difference that was measured is shown, though it proves no fault."""
    if not wrong:
        return Finding(name, "inconclusive", note.why, note.step or None, log=note.log or None)
    comparison, limit = min(wrong, key=lambda pair: _step(record, pair[0]))
    seen = _headline(record, _finding(comparison, limit, "inconclusive", _wrong(record, comparison)))
    return replace(seen, message=f"{note.why.rstrip('.')}. As measured, {seen.message}", log=note.log or None)


def _subject(comparison: Comparison) -> str:
    if comparison.kind == "output":
        return str(comparison.tensor)
    return f"{comparison.kind} of {comparison.tensor}" if comparison.tensor else comparison.kind


def _wrong(record: Record, comparison: Comparison) -> str:
    where = "" if comparison.rank is None else f" on {ranks(record, [comparison.rank])}"
    return f"the {_subject(comparison)}{where} {comparison.hint or 'differs from the reference'}"


def _headline(record: Record, first: Finding) -> Finding:
    """A loss or a learning rate that is off takes all the gradients or updates with it."""
    factor = shared_factor(record, "gradients" if first.check == "loss" else first.check, first.step)
    if factor is None:
        return first
    if first.check == "loss" or first.message.startswith("the learning rate"):
        return replace(first, message=f"{first.message}, and {factor.partition(MULTIPLE)[0]}{MULTIPLE}")
    return replace(first, message=factor)


def _finding(comparison: Comparison, limit: float, status: Status, message: str) -> Finding:
    where = comparison.step, comparison.rank, comparison.tensor
    return Finding(comparison.check, status, message, *where, limits.error(comparison), limit)
