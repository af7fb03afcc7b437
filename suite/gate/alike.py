"""Launches a script again with ranks that draw alike while they collate, where its batches could not be joined.

A detector draws a size for each batch, and also reduces a count over its ranks, which only a global batch can repeat.
"""

from __future__ import annotations

from dataclasses import replace

from suite.checks.common import complete
from suite.gate import verify
from suite.gate.version import Machine, Version
from suite.schema.record import Effect, Note, Record

REMARK = "Gradients were verified in a second launch, whose ranks drew the same random numbers while they collated."


def settle(record: Record, ours: Version, machine: Machine) -> Record:
    """That launch stands in only for what the first left unverified."""
    note = record.noted(Effect.UNVERIFIED, "gradients")
    if not (note and note.cause == "unjoined" and complete(record)):
        return record
    method = replace(record.setup.reference, collates_alike=True)
    settled = replace(record, setup=replace(record.setup, reference=method))
    again, _ = verify.verified(version(settled, ours).first(record.case.verified_steps), machine)
    if not complete(again):
        return record
    checks = {*note.checks, *(each for each in ("update", "reduction") if record.noted(Effect.UNVERIFIED, each))}
    kept = [each for each in record.comparisons if each.check not in checks or (each.step or 0) < note.step]
    found = [each for each in again.comparisons if each.check in checks and (each.step or 0) >= note.step]
    notes = [each for each in record.notes if each.effect is not Effect.UNVERIFIED or not checks >= {*each.checks}]
    notes += [each for each in again.notes if checks & {*each.checks} and each not in notes]
    notes += [] if again.noted(Effect.UNVERIFIED, "gradients") else [Note(Effect.REMARK, REMARK)]
    return replace(settled, comparisons=kept + found, notes=notes, compared_steps=again.compared_steps)


def version(record: Record, ours: Version) -> Version:
    """The one whose launches the record's comparisons with the reference come from."""
    alike = record.setup.reference.collates_alike
    return ours.with_setup(reference=replace(ours.inspected.setup.reference, collates_alike=alike))
