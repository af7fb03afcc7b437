"""A script's perturbed run, which shows the tensors in which `drift` must expect noise."""

from __future__ import annotations

from dataclasses import replace

from suite.checks import drift, outcome
from suite.checks.common import complete
from suite.checks.drift import miniatures, noise
from suite.gate import diagnosis, miniature, verify
from suite.gate.version import Machine, Version
from suite.runtime.launch.scratch import scratch
from suite.schema.baseline import Baseline
from suite.schema.record import Record, Trace


def of_first_baseline(record: Record, ours: Version, machine: Machine) -> Record:
    """Its code may never be committed as it is now, so a first baseline brings its own."""
    if not (_applies(record) and record.case.baseline.missing in ("error", "record")) or record.absence.new:
        return record
    if (small := record.miniature) and complete(small) and small.repeatable is not False:
        version = miniature.shortened(ours, small.setup.shortening)
        record = replace(record, miniature=replace(small, trace=_measured(small.trace, version, machine)))
    return replace(record, trace=_measured(record.trace, ours, machine))


def of_baseline(record: Record, baseline: Baseline, ours: Version, other: Version | None, machine: Machine) -> Baseline:
    """Where it may clear the run. It comes from the other version or the baseline's commit, and never from the run."""
    if not _applies(record):
        return baseline
    fresh, pair = baseline.origin.source == "version", miniatures.paired(record, baseline)
    owed = drift.may_be_noise(record, baseline)
    in_miniature = pair and drift.may_be_noise(*pair) and (owed or drift.check(record, baseline)[0].status == "pass")
    if not (owed or in_miniature):
        return baseline
    with scratch() as root:
        if not other or other.settings != baseline.settings:
            other = diagnosis.recorded_by(baseline, ours, machine, root)
        if not other or other.failure:
            return baseline
        if owed:
            baseline = replace(baseline, trace=_measured(baseline.trace, other, machine, fresh))
        if pair and in_miniature and (then := baseline.miniature):
            version = miniature.shortened(other, pair[0].setup.shortening)
            baseline = replace(baseline, miniature=replace(then, trace=_measured(then.trace, version, machine, fresh)))
    return baseline


def _applies(record: Record) -> bool:
    summarised = record.setup.traits.script and record.setup.reference.mode != "none"
    return summarised and record.repeatable is not False and not outcome.objection(record)


def _measured(trace: Trace, version: Version, machine: Machine, fresh: bool = True) -> Trace:
    """A trace that is not `fresh` may have been made by other code or on another machine, and is made again."""
    version = version.first(len(trace.digests)) if trace.curve else version
    plain = trace if fresh else verify.again(version, machine)
    perturbed = plain and verify.again(version, machine, stirred=True)
    return replace(trace, noise=noise.of(perturbed, plain, version.case.precision)) if plain and perturbed else trace
