"""A run that is identical to its baseline needs no twins: they would retrace the baseline's."""

from __future__ import annotations

from dataclasses import replace

from suite.baseline import Baseline
from suite.checks.drift import bits, kinds, packing
from suite.record import Record, Summary


def borrowed(record: Record, baseline: Baseline | None) -> Record | None:
    """The record with what the baseline's twins measured, or None unless that is all that its own would measure."""
    if baseline is None or baseline.settings != record.settings:
        return None
    ours, steps = record.trace, record.case.steps
    twinned = len(baseline.single_losses) == len(baseline.trace.loss_envelope) == steps
    if not twinned or not bits.same(ours, baseline.trace):
        return None
    theirs = packing.unpack(baseline, ours).summaries
    summaries: dict[str, list[Summary]] = {}
    for label, rows in ours.summaries.items():
        if kinds.split(label)[0] in kinds.BESIDE_TRAINING:  # no twin measures these
            summaries[label] = rows
            continue
        envelopes = {each.step: each.envelope for each in theirs.get(label, [])}
        if any(each.step not in envelopes for each in rows):
            return None
        summaries[label] = [each._replace(envelope=float(f"{envelopes[each.step]:.2g}")) for each in rows]
    trace = replace(ours, loss_envelope=baseline.trace.loss_envelope, summaries=summaries)
    return replace(record, trace=trace, single_losses=baseline.single_losses)
