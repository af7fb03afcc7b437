"""A script's miniature beside the baseline's, so that a change to evaluation or to a later epoch is red."""

from __future__ import annotations

from dataclasses import replace

from suite.checks import drift, miniature
from suite.checks.common import complete
from suite.checks.drift.long_runs import cut
from suite.schema.baseline import Baseline
from suite.schema.record import Record
from suite.schema.verdict import Finding

ARGUMENTS = "model.miniature_args"


def paired(record: Record, baseline: Baseline | None) -> tuple[Record, Baseline] | None:
    """Both miniatures, if they can be compared. Of unequal lengths, the steps that both went beyond."""
    small, then = record.miniature, baseline.miniature if baseline else None
    if not (baseline and small and then and complete(small)) or _other_arguments(small, then):
        return None
    shorter = min(small.case.steps, len(then.trace.digests))
    then = replace(then, settings=small.settings, origin=baseline.origin)
    if small.case.steps == len(then.trace.digests):
        return small, then
    small = replace(small, trace=cut(small.trace, shorter - 1))
    return small, replace(then, trace=cut(then.trace, shorter - 1))


def _other_arguments(small: Record, then: Baseline) -> bool:
    return small.settings.get(ARGUMENTS) != then.settings.get(ARGUMENTS)


def check(record: Record, baseline: Baseline | None) -> list[Finding]:
    """`drift` over both launches. The verified one speaks, unless the miniature has worse to say."""
    found = drift.check(record, baseline)
    if found[0].status != "pass" or not (pair := paired(record, baseline)):
        return found
    later = drift.check(*pair)
    if later[0].status == "pass" and (found[0].brief != "identical" or later[0].brief == "identical"):
        return found
    return [miniature.located(pair[0], each) for each in later]


def uncompared(record: Record, baseline: Baseline) -> str:
    """What a pass could not vouch for."""
    if not (small := record.miniature) or not complete(small):
        return ""
    if pair := paired(record, baseline):
        return drift.uncompared(*pair)
    why = f"had other {ARGUMENTS}" if baseline.miniature else "holds no miniature"
    remedy = "" if baseline.origin.source == "version" else f" {drift.RECORD_AGAIN}"
    return f"drift did not compare later epochs, evaluations or saves: {baseline.origin.name} {why}.{remedy}"
