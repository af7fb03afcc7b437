"""`drift` for a long run: step by step until shortly after the bits first differ, and by its curve from there on."""

from __future__ import annotations

from dataclasses import replace

from suite.checks.common import count, thinned
from suite.checks.drift import bits, causes, curves, differences
from suite.checks.drift.differences import Allowance, excess
from suite.schema.baseline import Baseline
from suite.schema.record import Record, Trace, TrainingCurve
from suite.schema.verdict import Finding

EARLY = 9
"""Steps. The last of so many is one that a run of any length summarises."""
NO_SPREAD = "no perturbed runs"


def cut(trace: Trace, steps: int) -> Trace:
    """As the trace of a run that took no more steps."""
    summaries = {label: [each for each in rows if each.step < steps] for label, rows in trace.summaries.items()}
    return replace(
        trace,
        digests=trace.digests[:steps],
        losses={rank: losses[:steps] for rank, losses in trace.losses.items()},
        summaries={label: rows for label, rows in summaries.items() if rows},
        printed=[each for each in trace.printed if each.step < steps],
        curve=None,
    )


def early(record: Record, baseline: Baseline) -> tuple[Record, Baseline]:
    """Both, cut to the steps that can be compared one by one."""
    new, old = record.trace, baseline.trace
    if not (new.curve or old.curve):
        return record, baseline
    steps = min(map(len, [*new.losses.values(), *old.losses.values()]), default=len(old.digests))
    shared = min(len(new.digests), len(old.digests), steps)
    new, old = cut(new, steps), cut(old, steps)
    if (first := bits.first_difference(new, old)) is not None:
        steps = first + min(EARLY, len(old.loss_envelope) or EARLY)
    # Under a smaller verify.steps, one side has summarised fewer.
    new, old = (replace(cut(each, steps), summaries=cut(each, min(steps, shared)).summaries) for each in (new, old))
    return replace(record, trace=new), replace(baseline, trace=old)


def onset(new: Trace, old: Trace) -> int | None:
    """The first step at which a loss may have other bits."""
    block = curves.first_difference(curves.of(new), curves.of(old))
    pairs = [list(zip(new.losses.get(rank, []), losses, strict=False)) for rank, losses in old.losses.items()]
    exact = (step for each in pairs for step, (now, then) in enumerate(each) if now != then)
    return None if block is None else min(exact, default=max(block, *map(len, pairs), 0))


def late(record: Record, baseline: Baseline, so_far: Finding) -> list[Finding]:
    """`so_far` is what the early steps showed, which is no failure."""
    name, new, old = baseline.origin.name, curves.of(record.trace), curves.of(baseline.trace)
    if new.steps != old.steps:
        message = f"changed from {name}: it ended after {count(new.steps, 'step')}, and took {old.steps} there"
        return [Finding("drift", "fail", message, min(new.steps, old.steps), brief="changed")]
    if not record.trace.curve:
        old = replace(old, series={label: rows for label, rows in old.series.items() if label in new.series})
    if (parted := onset(record.trace, baseline.trace)) is None:
        return _with_the_same_losses(record, baseline, new, old) or [so_far]
    # The run's own perturbed runs can only show that a difference is real.
    found = list(curves.compare(new, old, old.spread or new.spread, record.case.precision))
    if failures := [each for each in found if each.status == "fail"]:
        since = f"The losses have other bits from step {parted} on"
        lead = f"changed from {name}, by more than rounding moves it"
        return thinned([replace(each, message=f"{lead}: {each.message}. {since}") for each in failures])
    if not (found and old.spread):
        message = f"the losses have other bits from step {parted} on, and {name} has no perturbed runs to judge them by"
        return [Finding("drift", "inconclusive", message, brief=NO_SPREAD)]
    closest = max(found, key=lambda each: excess(each.observed, each.limit))
    message = f"other bits from step {parted} on, and a curve within the spread of the perturbed runs of {name}"
    return [replace(closest, message=message, brief="within spread")]


def _with_the_same_losses(record: Record, baseline: Baseline, new: TrainingCurve, old: TrainingCurve) -> list[Finding]:
    """Nothing has fed back into training, so whatever else differs is held to the limits of a single step."""
    name, precision = baseline.origin.name, record.case.precision
    if failures := [each for each in curves.compare(new, old, None, precision) if each.status == "fail"]:
        return thinned([replace(each, message=f"changed from {name}: {each.message}") for each in failures])
    if not (new.digest and old.digest and new.digest != old.digest and bits.comparable(record.trace, baseline.trace)):
        return []
    ours, theirs = (Trace(summaries={label: [each] for label, each in side.held.items()}) for side in (new, old))
    compared = list(differences.summaries(ours, theirs, Allowance(theirs, precision, old.steps), {}))
    if any(each.excess > 1 for each in compared):
        return causes.findings(record, baseline, compared)
    return [Finding("drift", "pass", f"rounding only, against {name}", observed=0.0, brief="rounding only")]
