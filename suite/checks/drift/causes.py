"""Differences as findings, each step's earliest first, since the later ones are its effects."""

from __future__ import annotations

import math
import statistics
from dataclasses import replace

from suite.checks.common import ranks, thinned
from suite.checks.drift import kinds
from suite.checks.drift.differences import Difference
from suite.schema.baseline import Baseline
from suite.schema.record import Record
from suite.schema.verdict import Finding, Status

_EVERY = {"gradient": "every gradient", "update": "every weight's update"}
_MEASURES = {
    "number": "relative change",
    "norm": "relative change in norm",
    "direction": "distance from the baseline's tensor, relative to its norm",
}


def findings(record: Record, baseline: Baseline, measured: list[Difference]) -> list[Finding]:
    """Of the differences that are beyond their limits, of which there is at least one."""
    failures = sorted(
        (each for each in measured if each.excess > 1),
        key=lambda each: (each.step, kinds.position(each.kind), -each.excess),
    )
    found = [finding(each) for each in failures]
    alongside = [each for each in measured if each.step == failures[0].step]
    found[0] = _headline(record, baseline, failures[0], alongside)
    return thinned([replace(each, message=f"changed from {baseline.origin.name}: {each.message}") for each in found])


def finding(difference: Difference) -> Finding:
    measure = "change in the loss" if difference.kind == "loss" else _MEASURES.get(difference.aspect, "")
    where = difference.step, difference.rank, difference.name or None
    figures = difference.observed, difference.limit
    status: Status = "fail" if difference.excess > 1 else "pass"
    return Finding("drift", status, _words(difference), *where, *figures, brief="changed", measure=measure)


def _words(difference: Difference) -> str:
    now, then, subject = difference.now, difference.then, kinds.subject(difference.kind, difference.name)
    match difference.aspect:
        case "count":
            return f"rank {difference.rank} has {now} losses, and had {then}"
        case "gone" if difference.kind in ("metric", "saved"):
            return f"{difference.name} is no longer {'logged' if difference.kind == 'metric' else 'saved'} at this step"
        case "gone" | "new":
            return f"{subject} is {difference.aspect}"
        case "number":
            where = "" if difference.rank is None else f" on rank {difference.rank}"
            return f"{subject}{where} is {now:.8g}, and was {then:.8g}{_times(now, then)}"
        case "norm":
            return f"{subject} has norm {now:.6g}, and had {then:.6g}{_times(now, then)}"
    return f"{subject} holds other values, with norm {now:.6g} where it had {then:.6g}"


def _times(now: float, then: float) -> str:
    """Nothing for a factor so near to one that the two numbers say it better."""
    telling = then and math.isfinite(now / then) and now / then > 0 and abs(now / then - 1) >= 0.01
    return f" ({now / then:.3g} times as large)" if telling else ""


def _headline(record: Record, baseline: Baseline, first: Difference, alongside: list[Difference]) -> Finding:
    found = finding(first)
    kind = "gradient" if first.kind == "loss" else first.kind
    if kind in _EVERY and (factor := _shared_factor([each for each in alongside if each.kind == kind])):
        shared = f"{_EVERY[kind]} is {factor:.5g} times what it was"
        if first.kind == "loss":
            return replace(found, message=f"{found.message}, and {shared}")
        cause = "is the loss or the exchange scaled?" if kind == "gradient" else "did the learning rate change?"
        return replace(found, message=f"{shared}: {cause}")
    if kind == "gradient" and (fed := _fed_otherwise(record, baseline, first.step)):
        message = f"{ranks(record, fed)} {'was' if len(fed) == 1 else 'were'} fed other data, and {found.message}"
        return replace(found, message=message)
    return found


def _shared_factor(differences: list[Difference]) -> float | None:
    factors = [each.now / each.then if each.then else math.inf for each in differences if each.now or each.then]
    if len(factors) < 2 or not all(map(math.isfinite, factors)) or all(each.excess <= 1 for each in differences):
        return None
    middle = statistics.median(factors)
    return middle if max(factors) - min(factors) < 0.01 * min(abs(middle - 1), middle or 1) else None


def _fed_otherwise(record: Record, baseline: Baseline, step: int) -> list[int]:
    """Ranks whose data differs from this step on. Data that differed before and did no harm is not the cause."""

    def first(ours: list[str], theirs: list[str]) -> int | None:
        pairs = enumerate(zip(ours, theirs, strict=False))
        return next((number for number, (now, then) in pairs if now and then and now != then), None)

    return [
        rank for rank, ours in record.trace.inputs.items() if first(ours, baseline.trace.inputs.get(rank, [])) == step
    ]
