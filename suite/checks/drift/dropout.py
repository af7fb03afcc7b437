"""Baselines that were recorded with dropout off, as those of format 1 were under slices, stages and more."""

from __future__ import annotations

from dataclasses import replace

from suite.checks.drift.bits import first_difference
from suite.schema.baseline import Baseline
from suite.schema.record import Record

OUTDATED = (
    "The baseline was recorded with dropout off, so drift compared a second launch made that way, and cannot see a "
    "change in dropout. Record the baseline again: promote this run."
)


def was_off(record: Record, baseline: Baseline) -> bool:
    """Whether the baseline was made without the dropout that this run had."""
    case, setup = record.case, record.setup
    if baseline.trace.all_kinds or not setup.reference.dropout or setup.traits.script:
        return False
    return case.mesh.splits_model or setup.reference.mode == "global_batch" or (case.recompute and case.device == "cpu")


def matters(record: Record, baseline: Baseline) -> bool:
    """Whether the launch without dropout gave other numbers, and so stands in for the run's."""
    other = record.without_dropout
    return other is not None and was_off(record, baseline) and first_difference(other, record.trace) is not None


def comparable(record: Record, baseline: Baseline) -> Record:
    other = record.without_dropout
    return replace(record, trace=other) if other and matters(record, baseline) else record
