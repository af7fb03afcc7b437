"""Launches a case again in a wider precision, where rounding in its own could hide a fault."""

from __future__ import annotations

from dataclasses import replace

from suite.checks import integrity
from suite.checks.limits import Tolerance
from suite.errors import UsageError
from suite.gate import verify, version
from suite.gate.version import Machine, Version
from suite.schema.record import Comparison, Effect, Note, Record, Wider
from suite.trace.formats import HALF


def settle(record: Record, ours: Version, machine: Machine) -> Record:
    """A script in half precision tries float32 first, since Paddle's sharding and fused kernels have no float64."""
    if record.case.precision == "fp64" or record.failure or not _is_doubtful(record, record.comparisons):
        return record
    half = any(each.precision in HALF for each in record.comparisons)
    found = _launched("fp32" if half else "fp64", ours, machine)
    if half and not found.obstacle and _is_doubtful(record, found.comparisons):
        found = found if (widest := _launched("fp64", ours, machine)).obstacle else widest
    return replace(record, wider=found)


def _is_doubtful(record: Record, comparisons: list[Comparison]) -> bool:
    """A case that is wrong anyway is not repeated."""
    tolerance = Tolerance.of(record)
    return any(map(tolerance.is_doubtful, comparisons)) and tolerance.within_limits(comparisons)


def _launched(precision: str, ours: Version, machine: Machine) -> Wider:
    try:
        wide = widened(precision, ours, machine)
    except UsageError as error:  # such as a model that no longer fits in memory
        return Wider(precision, obstacle=Note(Effect.UNVERIFIED, str(error)))
    if wide.inspected.unsupported:
        return Wider(precision, obstacle=Note(Effect.UNVERIFIED, wide.inspected.unsupported))
    again, _ = verify.verified(wide, machine.doing(f"verifying in {precision}", logs=f"{precision}-"))
    obstacle = again.noted(Effect.UNVERIFIED, "gradients")
    if not obstacle and again.compared_steps < wide.case.verified_steps:
        obstacle = Note(Effect.UNVERIFIED, integrity.completion(again)[0].message, step=again.compared_steps)
    return Wider(precision, [each for each in again.comparisons if each.check != "update"], obstacle)


def widened(precision: str, ours: Version, machine: Machine) -> Version:
    case, setup = ours.case, ours.inspected.setup
    case = replace(case, verify=replace(case.verify, resume=False)).first(case.verified_steps)
    if case.fault and case.fault.options["step"] >= case.steps:
        case = replace(case, fault=None)
    if not setup.traits.script:
        case = replace(case, precision=precision, amp_level="O1")
        return version.inspect(case, machine.servers, machine.sandboxes, machine.devices)
    return replace(ours.with_setup(arithmetic=replace(setup.arithmetic, widened=precision)), case=case)
