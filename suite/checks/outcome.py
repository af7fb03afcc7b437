"""The one function that decides a case. `run`, `gate`, `check` and `promote` all call it."""

from __future__ import annotations

import shlex
from dataclasses import replace
from pathlib import Path

from suite import checks
from suite.checks import drift, habits, miniature, policy, straggler
from suite.checks.common import complete
from suite.checks.drift import miniatures
from suite.schema.baseline import Baseline
from suite.schema.record import Effect, Record
from suite.schema.verdict import ADVISORY, RUN_ID, CaseVerdict, Finding, Outcome

SAME_INPUT = "Every rank gets the same input, so this case cannot see a missing exchange of gradients."
PROJECT = "suite_conf/project.yaml"
MOST_WRITTEN = 200


def decide(record: Record, baseline: Baseline | None) -> CaseVerdict:
    """A pure function of what was measured, what it is compared with, and the policy, which is in the record."""
    record = policy.held_to(record, baseline)
    case, findings = record.case, checks.judge(record, baseline)
    blocking = [each for each in findings if each.status == "inconclusive" and _blocks(record, each.check)]
    status: Outcome = "pass"
    reason = record.stopped
    if any(each.status == "fail" for each in findings):
        status = "fail"
    elif reason or blocking:
        status, reason = "error", reason or _reason(record, blocking[0])
    notes = [*record.setup.notes, *(n.text for n in record.notes if n.effect is Effect.REMARK and not n.checks)]
    notes += [] if record.setup.reference.dropout else ["Verified with any dropout off."]
    new_habits, old_habits = habits.told(record, baseline)
    warnings = [*_warnings(record, baseline, findings), *new_habits]
    return replace(
        CaseVerdict.of(case),
        status=status,
        reason=reason,
        remedy=[] if status == "pass" or record.stopped else _remedy(record, baseline, blocking, status),
        findings=findings,
        notes=[*notes, *old_habits, *policy.notes(record, warnings)],
        unchecked=unchecked(findings),
        accepted=[each.check for each in findings if each.status == "inconclusive" and each.check in case.accept],
        warnings=warnings,
        followed=miniature.reach(record),
        shims=list(record.setup.shims),
        baseline=baseline.origin if baseline else None,
        loss_gap=checks.loss_gap(record),
        written=record.written[:MOST_WRITTEN],
        deleted=record.deleted[:MOST_WRITTEN],
        writes_discarded=case.discard_writes and not case.built_in,
    )


def objection(record: Record) -> str | None:
    """Why a run can never be a baseline. It is judged under its own policy, as if it were the case's first."""
    own = policy.as_its_own(record)
    first = replace(own.case, against=None, against_python=None, baseline=replace(own.case.baseline, missing=None))
    verdict = decide(replace(own, case=first, other_absence=None), None)
    for finding in verdict.findings:
        if finding.status == "fail" and finding.correctness:
            return f"{finding.check} failed: {finding.message}"
        if finding.status == "inconclusive" and finding.correctness and finding.check not in verdict.accepted:
            return f"{finding.check} is inconclusive: {finding.message}"
    return record.stopped or (None if complete(record) else "it did not take all of its steps")


def unchecked(findings: list[Finding]) -> dict[str, str]:
    return {f.check: f.message for f in findings if f.status in ("skipped", "inconclusive") and f.correctness}


def _blocks(record: Record, check: str) -> bool:
    """Whether the case cannot pass while this check is inconclusive."""
    needed = record.case.asks_for_comparison if check == "drift" else check not in ADVISORY
    return needed and check not in record.case.accept


def _reason(record: Record, finding: Finding) -> str:
    if finding.check != "drift":
        return f"{finding.check} is inconclusive: {finding.message}"
    if record.other_absence and not record.other_absence.new:
        return f"Not compared: {finding.message}"
    if finding.brief == drift.NO_BASELINE:
        remedy = "Promote this run with `suite baseline promote`, or pass baseline.missing=record."
        return f"A baseline is required, and {finding.message}. {remedy}"
    return f"A baseline is required, and this one cannot judge the case: {finding.message}. {drift.REMEDY}"


def _remedy(record: Record, baseline: Baseline | None, blocking: list[Finding], status: Outcome) -> list[str]:
    """The way out for a team that means it: first to accept what is unverified, then to agree on the new policy."""
    own = policy.as_its_own(record)
    unverified = [each.check for each in blocking if each.correctness and each.check not in own.case.accept]
    if unverified and status == "error" and complete(record):
        line = f"accept: [{', '.join(dict.fromkeys([*own.case.accept, *unverified]))}]"
        return [f"To let the case pass without that, add this line to {PROJECT}:", line]
    if not record.own_limits or objection(record):
        return []
    folder, steps = own.case.baseline.dir, []
    if folder is None:
        folder, steps = "baselines", [f"Then have the gate read that folder, by this line in {PROJECT}:"]
        steps.append("baseline: {dir: baselines}")
    elif Path(folder).is_relative_to(own.case.tree.workdir):
        folder = str(Path(folder).relative_to(own.case.tree.workdir))
    return [
        "If the looser policy is meant, record a baseline under it, and commit the file with the change:",
        shlex.join(["suite", "baseline", "promote", RUN_ID, "--reason", f"loosens {', '.join(record.own_limits)}"]),
        shlex.join(["suite", "baseline", "export", folder]),
        shlex.join(["git", "add", folder]),
        *steps,
    ]


def _warnings(record: Record, baseline: Baseline | None, findings: list[Finding]) -> list[str]:
    """What a pass does not vouch for."""
    found = [*record.setup.warnings, *policy.warnings(record, baseline), *straggler.warnings(findings)]
    if _same_input(record):
        found.append(SAME_INPUT)
    changed = next(each for each in findings if each.check == "drift")
    if baseline and complete(record) and changed.status in ("pass", "skipped"):
        found.append(drift.uncompared(record, baseline) if changed.status == "pass" else changed.message)
        found.append(miniatures.uncompared(record, baseline) if changed.status == "pass" else "")
    if baseline and changed.status == "inconclusive" and not (record.stopped or record.other_absence):
        found.append(f"drift could not judge this case: {changed.message}. {drift.REMEDY}")
    return list(dict.fromkeys(filter(None, found)))


def _same_input(record: Record) -> bool:
    """Their gradients are then equal whether or not they are exchanged."""
    steps = record.by_step()
    if len(record.leaders()) < 2 or not steps:
        return False
    return all(by_rank[0].inputs and len({step.inputs for step in by_rank}) == 1 for by_rank in steps)
