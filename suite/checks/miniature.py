"""What the checks' findings in a script's miniature mean for its case."""

from __future__ import annotations

from dataclasses import replace

from suite.schema.record import Record
from suite.schema.verdict import Finding


def joined(own: list[Finding], small: Record, found: list[Finding]) -> list[Finding]:
    """The verified launch's findings, with those `found` in the miniature that say more of their check."""
    said = {each.check: _weight(each) for each in sorted(own, key=_weight)}
    counted = (each for each in found if each.status != "inconclusive" or _shows_a_difference(each))
    more = [located(small, each) for each in counted if _weight(each) > said.get(each.check, -1)]
    checks = {each.check for each in more}
    return [*(each for each in own if each.check not in checks), *more]


def _weight(finding: Finding) -> int:
    return ("skipped", "pass", "inconclusive", "fail").index(finding.status)


def _shows_a_difference(finding: Finding) -> bool:
    return finding.observed is not None and finding.limit is not None and finding.observed > finding.limit


def located(small: Record, finding: Finding) -> Finding:
    if finding.status == "skipped":
        return finding
    course = max((rank.course for rank in small.ranks), key=lambda each: len(each.starts))
    epoch = None if finding.step is None else course.epoch_of(finding.step)
    where = "in the miniature" if epoch is None else f"in epoch {epoch} of the miniature"
    return replace(finding, message=f"{where}, {finding.message}", miniature=True, epoch=epoch)
