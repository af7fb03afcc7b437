"""Launching a case again, to tell a change from code that never gives the same numbers twice."""

from __future__ import annotations

from dataclasses import replace

from suite.checks import drift, outcome
from suite.checks.common import complete
from suite.checks.drift import bits, miniatures, spread
from suite.gate import alike, miniature, verify
from suite.gate.version import Machine, Version
from suite.schema.baseline import MOVED, Baseline
from suite.schema.record import Record, Trace


def settle(
    record: Record, baseline: Baseline | None, ours: Version, other: Version | None, machine: Machine
) -> tuple[Record, Baseline | None]:
    """Both, with what is needed of their repeatability. A run that is meant to become a baseline must know its own."""
    if outcome.objection(record):
        return record, baseline  # it is wrong in any case
    return _settled(record, baseline, ours, other, machine, record)


def settle_miniature(
    record: Record, baseline: Baseline | None, ours: Version, other: Version | None, machine: Machine
) -> tuple[Record, Baseline | None]:
    small, pair = record.miniature, miniatures.paired(record, baseline)
    if not (small and complete(small)) or outcome.objection(record):
        return record, baseline
    plan, (compared, then) = small.setup.shortening, pair or (small, None)
    versions = miniature.shortened(alike.version(record, ours), plan), other and miniature.shortened(other, plan)
    small, then = _settled(small, then, *versions, machine, compared)
    if baseline and baseline.miniature and then:
        known = replace(baseline.miniature, repeatable=then.repeatable, spread=then.spread)
        baseline = replace(baseline, miniature=known)
    return replace(record, miniature=small), baseline


def _settled(
    record: Record, baseline: Baseline | None, ours: Version, other: Version | None, machine: Machine, compared: Record
) -> tuple[Record, Baseline | None]:
    """`compared` is as much of the record as the baseline covers."""
    found = drift.check(compared, baseline)[0]
    if drift.UNMEASURED in found.message and is_unsteady(record, ours, machine):
        return replace(record, repeatable=False), baseline
    if record.trace.loss_envelope:
        return record, baseline  # the suite draws its random numbers
    if found.brief == "identical":
        return replace(record, repeatable=True), baseline
    owed = (
        (found.status != "pass" or bool(baseline.spread))
        if baseline
        else record.case.baseline.missing in ("error", "record")
    )
    if not owed:
        return record, baseline
    # Most code repeats itself, and digests alone can show that.
    if again := verify.again(ours, machine, summarised=bool(bits.undigested(record.trace))):
        if _same(again, record.trace):
            record = replace(record, repeatable=True)
        else:
            record = replace(record, repeatable=False, spread=_spread(ours, machine, [record.trace]))
    if baseline and other and _is_owed(record, baseline, other):
        baseline = _of_other(baseline, other, machine)
    return record, baseline


def is_unsteady(record: Record, version: Version, machine: Machine) -> bool:
    """Whether launches differ in their bits, as where a GPU's kernels add with atomics. Two may agree by chance."""
    further = range(1, spread.LAUNCHES) if record.case.device != "cpu" else ()
    traces = (verify.again(version, machine, summarised=False) for _ in further)
    return any(trace and not bits.same(trace, record.trace) for trace in traces)


def _is_owed(record: Record, baseline: Baseline, other: Version) -> bool:
    """The other version speaks for a baseline that it shares. What repeated on another machine need not here."""
    shared = other.settings == baseline.settings == record.settings and baseline.origin.note != MOVED
    return shared and not baseline.spread and (baseline.repeatable is None or record.repeatable is False)


def _of_other(baseline: Baseline, other: Version, machine: Machine) -> Baseline:
    traces = [baseline.trace]
    for _ in range(2):
        if (again := verify.again(other, machine)) is None:
            return baseline
        if _same(again, traces[-1]):
            return replace(baseline, repeatable=True)
        traces.append(again)
    own = traces if baseline.origin.source == "version" else traces[1:]
    return replace(baseline, repeatable=False, spread=_spread(other, machine, own))


def _spread(version: Version, machine: Machine, traces: list[Trace]) -> spread.Spread:
    """Empty if a launch does not finish: too few would give a limit that means nothing."""
    while len(traces) < spread.LAUNCHES:
        if (again := verify.again(version, machine)) is None:
            return {}
        traces = [*traces, again]
    return spread.of(traces)


def _same(one: Trace, another: Trace) -> bool:
    ours, theirs = bits.undigested(one), bits.undigested(another)
    beside = all(ours[label] == theirs[label] for label in ours.keys() & theirs.keys())
    return beside and bits.same(one, another)
