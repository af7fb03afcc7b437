"""What a pass does not vouch for."""

from __future__ import annotations

from suite.checks import drift, loosened
from suite.checks.drift import dropout
from suite.schema.baseline import Baseline
from suite.schema.record import Record
from suite.schema.verdict import ADVISORY, Finding

SAME_INPUT = "Every rank gets the same input, so this case cannot see a missing exchange of gradients."


def unchecked(findings: list[Finding]) -> dict[str, str]:
    """The checks of correctness that did not run, each with the reason."""
    return {each.check: each.message for each in findings if each.status == "skipped" and each.check not in ADVISORY}


def warnings(record: Record, baseline: Baseline | None, findings: list[Finding]) -> list[str]:
    found = [*record.setup.warnings, *loosened.warnings(record, baseline)]
    if _same_input(record):
        found.append(SAME_INPUT)
    if baseline and dropout.matters(record, baseline):
        found.append(dropout.OUTDATED)
    changed = next(each for each in findings if each.check == "drift")
    if baseline and changed.status == "pass":
        found.append(drift.uncompared(record, baseline))
    if changed.status == "inconclusive":
        found.append(f"drift could not judge this case: {changed.message}. {drift.REMEDY}")
    return [each for each in found if each]


def _same_input(record: Record) -> bool:
    """Their gradients are then equal whether or not they are exchanged."""
    steps = record.by_step()
    if len({rank.position.shard for rank in record.ranks}) < 2 or not steps:
        return False
    return all(by_rank[0].inputs and len({step.inputs for step in by_rank}) == 1 for by_rank in steps)
