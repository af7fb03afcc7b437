"""Did the numbers change? Identical, rounding only, or changed."""

from __future__ import annotations

from dataclasses import replace

from suite.checks import limits
from suite.checks.common import complete, thinned
from suite.checks.drift import bits, causes, differences, kinds, long_runs, noise, packing, spread
from suite.checks.drift.differences import Allowance, Difference, excess, onset
from suite.schema.baseline import Baseline
from suite.schema.record import Record
from suite.schema.verdict import Finding

REMEDY = "Gate with against=, or promote this run, which knows its spread."
RECORD_AGAIN = "Record the baseline again: promote this run, and export it if you keep files."
NO_BASELINE = "no baseline"
UNMEASURED = "a tensor has other bits, and nothing that was measured shows by how much, so it cannot pass as rounding"
ATOMICS = "two launches of one version differ in their last bits on this device"
_UNCOMPARED = {
    "buffer": "buffers",
    "extra": "layers that no optimizer owns",
    "evaluation": "outputs in evaluation mode",
    "metric": "logged numbers",
    "saved": "saved objects",
}


def check(record: Record, baseline: Baseline | None) -> list[Finding]:
    if not complete(record):
        return [Finding("drift", "skipped", "the run did not finish, and shared steps alone prove nothing")]
    found = _against(record, baseline) if baseline else [_absent(record)]
    if found[0].status != "fail" and (other := record.other_absence) and not other.new:
        return [Finding("drift", "inconclusive", other.why, brief="not compared")]
    lacks_dropout = baseline and (baseline.trace.masks, record.trace.masks) == ("off", "recorded")
    if baseline and lacks_dropout and baseline.settings == record.settings and found[0].status == "fail":
        message = f"drift compared nothing: the baseline was recorded with dropout off. {RECORD_AGAIN}"
        return [Finding("drift", "skipped", message, brief="old baseline")]
    return found


def _absent(record: Record) -> Finding:
    absence = record.absence
    owed = record.case.baseline.missing == "error" and not absence.new
    return Finding(
        "drift", "inconclusive" if owed else "skipped", absence.why, brief="new" if absence.new else NO_BASELINE
    )


def _against(record: Record, baseline: Baseline) -> list[Finding]:
    name = baseline.origin.name
    if settings := differing(record.settings, baseline.settings):
        return [_changed(f"changed: settings differ from {name}: {', '.join(settings)}")]
    found = _step_by_step(*long_runs.early(record, baseline))
    is_long = record.trace.curve or baseline.trace.curve
    return long_runs.late(record, baseline, found[0]) if is_long and found[0].status == "pass" else found


def _step_by_step(record: Record, baseline: Baseline) -> list[Finding]:
    name, first = baseline.origin.name, bits.first_difference(record.trace, baseline.trace)
    compared = _measure(record, baseline, undigested_only=bits.same(record.trace, baseline.trace))
    if any(each.excess > 1 for each in compared):
        failures = causes.findings(record, baseline, compared)
    elif first is not None and not any(map(_moved, compared)):
        if record.case.device != "cpu" and False in (record.repeatable, baseline.repeatable):
            message = f"rounding only, against {name}: all that was measured is the same, and {ATOMICS}"
            return [Finding("drift", "pass", message, observed=0.0, brief="rounding only")]
        failures = [_changed(f"changed from {name}: {UNMEASURED}", first)]
    elif any(each.observed for each in compared):
        closest = causes.finding(max(compared, key=lambda each: each.excess))
        return [replace(closest, message=f"rounding only, against {name}", brief="rounding only")]
    elif not bits.comparable(record.trace, baseline.trace):
        return [Finding("drift", "pass", f"the losses and summaries of {name}", observed=0.0, brief="same losses")]
    else:
        return [Finding("drift", "pass", f"identical to {name}", observed=0.0, brief="identical")]
    if record.repeatable is False or baseline.spread:
        return _unrepeatable(record, baseline, compared, failures)
    return failures


def differing(new: dict[str, object], old: dict[str, object]) -> list[str]:
    keys = sorted(key for key in new.keys() | old.keys() if new.get(key) != old.get(key))
    return [f"{key} is {new.get(key, 'unset')}, was {old.get(key, 'unset')}" for key in keys]


def measured(record: Record, baseline: Baseline) -> list[Finding]:
    """Every loss and tensor at every step that both sides have, within its limit or not."""
    record, baseline = long_runs.early(record, baseline)
    every = (each for each in _measure(record, baseline, undigested_only=False) if each.observed is not None)
    return [causes.finding(each) for each in every]


def may_be_noise(record: Record, baseline: Baseline) -> bool:
    """Whether the run fails only where the baseline's noise, which has not been measured, might clear it."""
    if baseline.trace.noise is not None or baseline.spread or record.settings != baseline.settings:
        return False
    record, baseline = long_runs.early(record, baseline)
    if bits.same(record.trace, baseline.trace):
        return False
    return noise.may_explain(_measure(record, baseline, undigested_only=False), packing.unpack(baseline, record.trace))


def uncompared(record: Record, baseline: Baseline) -> str:
    """What a pass could not vouch for, because one side has no summary of it."""
    record, baseline = long_runs.early(record, baseline)
    new, old = record.trace, baseline.trace
    same_bits = bits.same(new, old)
    if not same_bits and not (new.summaries and (old.summaries or baseline.packed)):
        return "drift compared the losses alone: under verify.reference=none, tensors are not summarised."
    known = {*old.summaries, *packing.labels(baseline.packed)}
    arrived = {kinds.split(label)[0] for label in differences.renamed(new, old).summaries if label not in known}
    arrived |= {"metric"} if new.printed and not old.printed else set()
    lacking = [words for kind, words in _UNCOMPARED.items() if kind in arrived and not (same_bits and kind == "buffer")]
    said = [f"drift did not compare new {' or '.join(lacking)}, which the baseline lacks."] if lacking else []
    said += [] if bits.comparable(new, old) else ["drift did not compare digests, which the baseline made otherwise."]
    return " ".join([*said, RECORD_AGAIN]) if said else ""


def _changed(message: str, step: int | None = None) -> Finding:
    return Finding("drift", "fail", message, step, brief="changed")


def _measure(record: Record, baseline: Baseline, undigested_only: bool) -> list[Difference]:
    """Where digests agree, they outrank summaries, whose last digits depend on the machine."""
    old = baseline.trace if undigested_only else packing.unpack(baseline, record.trace)
    new = differences.renamed(record.trace, old)
    allowance = Allowance(old, record.case.precision, since := onset(new, old))
    compared = [
        *differences.losses(new, old, allowance),
        *differences.presence(record, new, old),
        *differences.printed(new, old, allowance),
        *differences.summaries(new, old, allowance, packing.coarsest(baseline.packed)),
    ]
    repeats = record.repeatable is not False and not baseline.spread  # or a layer may go unused by chance
    if record.setup.traits.script and repeats and bits.comparable(new, old):
        compared += [each for each in noise.presence(new, old, limits.Tolerance.of(record)) if each not in compared]
    compared = [each for each in compared if each.kind in kinds.UNDIGESTED or not undigested_only]
    return [noise.allowed(each, old.noise, since) for each in compared]


def _moved(difference: Difference) -> bool:
    """Whether it can account for a digest. A projection alone cannot: another processor rounds that differently."""
    return difference.kind not in kinds.UNDIGESTED and difference.now != difference.then


def _unrepeatable(
    record: Record, baseline: Baseline, compared: list[Difference], failures: list[Finding]
) -> list[Finding]:
    """Only the baseline's spread can make a run pass. The run's own can only show that a difference is real."""
    name, lead = baseline.origin.name, failures[0]
    if baseline.repeatable:
        cause = f"it now differs from itself between runs, and {name} did not: was a seed dropped?"
        message = f"{cause} It {lead.message}"
        return [replace(lead, message=message, brief="not repeatable"), *failures[1:]]
    if missing := [each for each in compared if each.observed is None]:
        return causes.findings(record, baseline, missing)
    old = packing.unpack(baseline, record.trace)
    ours, theirs = record.spread or spread.of([record.trace]), baseline.spread or spread.of([old])
    found = list(spread.compare(ours, theirs, baseline.spread or record.spread, Allowance(old, record.case.precision)))
    if beyond := [each for each in found if excess(each.observed, each.limit) > 1]:
        lead_in = f"changed from {name}, by more than repeats differ"
        return thinned([replace(each, message=f"{lead_in}: {each.message}") for each in beyond])
    if outliers := spread.outliers(compared, baseline.spread or record.spread):
        return causes.findings(record, baseline, outliers)
    if not (found and baseline.spread):
        message = f"it differs from itself between runs, and whether {name} did so too is not known"
        return [Finding("drift", "inconclusive", message, brief="not repeatable")]
    closest = max(found, key=lambda each: excess(each.observed, each.limit))
    message = f"within the spread of {name}, which differs from itself between runs"
    return [replace(closest, status="pass", message=message, brief="within spread")]
