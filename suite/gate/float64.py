"""Repeats a case in float64 where rounding in its own precision could hide a fault."""

from __future__ import annotations

from dataclasses import replace

from suite.checks.common import complete
from suite.checks.limits import Tolerance
from suite.gate import verify, version
from suite.gate.version import Machine, Version
from suite.schema.case import Case
from suite.schema.record import Record


def settle(record: Record, ours: Version, machine: Machine) -> Record:
    """A case that is wrong anyway is not repeated. One that cannot run in float64 is left as it is."""
    tolerance, case = Tolerance.of(record), record.case
    doubtful = any(map(tolerance.is_doubtful, record.comparisons)) and tolerance.within_limits(record.comparisons)
    if not (doubtful and complete(record)) or case.precision == "fp64":
        return record
    inspected = widened(case, machine)
    if inspected.inspected.unsupported:
        return record
    again, _ = verify.verified(inspected, machine)
    if not complete(again) or again.compared_steps < case.verified_steps:
        return record
    return replace(record, in_float64=[each for each in again.comparisons if each.check != "update"])


def widened(case: Case, machine: Machine) -> Version:
    verifying = replace(case.verify, resume=False)
    wide = replace(case, precision="fp64", amp_level="O1", steps=case.verified_steps, verify=verifying)
    if case.fault and case.fault.options["step"] >= wide.steps:
        wide = replace(wide, fault=None)
    return version.inspect(wide, machine.servers, machine.sandboxes)
