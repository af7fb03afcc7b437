"""Checks that need no reference: completion, finite, replicas, rewrite and resume."""

from __future__ import annotations

import math
from dataclasses import replace

from suite.checks.common import complete, count, ranks, thinned
from suite.schema.record import Effect, Record, Resumed, Step
from suite.schema.verdict import Finding

RATES_DIFFER = "the ranks' learning rates differ"


def completion(record: Record) -> list[Finding]:
    if note := record.noted(Effect.UNVERIFIED, "completion"):
        return [Finding("completion", "inconclusive", note.text)]
    if complete(record):
        return [Finding("completion", "pass", f"every rank took {count(record.case.steps, 'step')}")]
    reported = [_first_missing(rank.steps) + rank.late for rank in record.ranks] or [0]
    failure = record.failure
    if record.case.to_end and (uneven := _ended_apart(record, reported)):
        return [uneven]
    rank = failure.rank if failure else reported.index(min(reported))
    missing = min(reported) if rank is None else reported[rank]
    step = missing if missing < record.case.steps or record.case.to_end else None
    if failure is None:
        message = f"rank {rank} reported {missing} of {count(record.case.steps, 'step')}"
        return [Finding("completion", "fail", message, step, rank)]
    if not failure.is_regression:
        return [Finding("completion", "inconclusive", failure.message, step, log=failure.log or None)]
    return [Finding("completion", "fail", failure.message, step, rank, failure.tensor, log=failure.log or None)]


def _ended_apart(record: Record, reported: list[int]) -> Finding | None:
    """The ranks that go on take more steps, or wait for the one that has ended."""
    ended, failure = [number for number, rank in enumerate(record.ranks) if rank.finished], record.failure
    first, hung = min(ended, key=reported.__getitem__, default=None), failure and failure.kind == "hung"
    if first is None or not (reported[first] < max(reported) or (hung and len(ended) < len(reported))):
        return None
    others = [number for number, taken in enumerate(reported) if taken > reported[first] or number not in ended]
    message = f"rank {first} ended after {count(reported[first], 'step')}, and {ranks(record, others)} went on"
    message += f": {failure.message}" if failure and failure.is_regression else ""
    return Finding("completion", "fail", message, reported[first], first, log=failure.log or None if failure else None)


def _first_missing(steps: list[Step]) -> int:
    return next((number for number, step in enumerate(steps) if step.step != number), len(steps))


def finite(record: Record) -> list[Finding]:
    listed = [{step.step: step for step in [*rank.steps, *rank.later]} for rank in record.ranks]
    steps = {number for own in listed[:1] for number in own if all(number in each for each in listed)}
    skipped = {number for number in steps if all(each[number].overflow for each in listed)}
    losses, tensors = [], []
    for number, rank in enumerate(record.ranks):
        who = ranks(record, [number])
        for step in [*rank.steps, *rank.later]:
            if step.loss is not None and not math.isfinite(step.loss):
                losses.append(Finding("finite", "fail", f"the loss is {step.loss} on {who}", step.step, number))
            if step.overflow and step.step not in skipped and step.step in steps:
                message = f"{who} skipped its update after an overflow, and other ranks did not"
                losses.append(Finding("finite", "fail", message, step.step, number))
            for kind, name in sorted(step.non_finite, key=lambda tensor: tensor[0] != "gradient"):
                if not (kind == "gradient" and step.step in skipped):
                    message = f"the {kind} of {name} holds NaN or infinity on {who}"
                    tensors.append(Finding("finite", "fail", message, step.step, number, name))
    if losses or tensors:
        return thinned(losses + tensors)
    if not steps:
        return [Finding("finite", "skipped", "no step was completed")]
    if len(skipped) == len(steps):
        return [Finding("finite", "inconclusive", "the loss scale overflowed at every step, so none updated")]
    overflows = f"; every rank skipped {count(len(skipped), 'step')} for an overflow" if skipped else ""
    return [Finding("finite", "pass", f"no NaN or infinity{overflows}")]


def replicas(record: Record) -> list[Finding]:
    failures = []
    for divergence in sorted(
        record.divergences, key=lambda each: (each.step, each.kind != "learning rate", each.kind != "weight")
    ):
        most, odd = divergence.groups[0], divergence.groups[-1]
        label = _label(divergence.kind, divergence.tensor)
        message = f"the {label} on {ranks(record, odd)} differs from {ranks(record, most)}"
        if divergence.kind == "learning rate":
            message = f"{RATES_DIFFER}: {message}. Is the scheduler stepped on every rank alike?"
        if divergence.step < 0:
            message += " before step 0: initial weights not broadcast?"
        if divergence.since is not None:
            message += f": it happened in steps {divergence.since} to {divergence.step}"
        failures.append(
            Finding("replicas", "fail", message, max(divergence.step, 0), odd[0], divergence.tensor or None)
        )
    if failures:
        return thinned(failures)
    if not record.replicated:
        return [Finding("replicas", "skipped", "no tensor is held by two ranks")]
    return [Finding("replicas", "pass", "replicated tensors have the same bits on every rank")]


def rewrite(record: Record) -> list[Finding]:
    """An option that leaves a static program as it was would pass untested."""
    findings = []
    for each in record.rewrites:
        changed = each.within != each.without
        message = f"{each.option}: {each.what} went from {each.without} to {each.within}"
        findings.append(Finding("rewrite", "pass" if changed else "fail", message, observed=each.within))
    return findings


def resume(record: Record) -> list[Finding]:
    resumed = record.resumed if record.case.verify.resume else None
    if resumed is None and record.case.verify.resume and complete(record):
        note = record.noted(Effect.UNVERIFIED, "resume")
        why = note.text if note else record.stopped or "the run wrote no checkpoint"
        return [Finding("resume", "inconclusive", f"verify.resume=true cannot be honoured: {why}")]
    if resumed is None:
        reason = "the unbroken run did not finish" if record.case.verify.resume else "verify.resume is off"
        return [Finding("resume", "skipped", reason)]
    size = record.case.verify.resume_world_size
    where = f" on {count(size, 'rank')}" if size else ""
    restart = f"restarted{where} from the checkpoint before step {resumed.step}"
    restart += " of the miniature" if resumed.in_miniature else ""
    if failure := resumed.failure:
        message = f"{restart}, {failure.message}"
        if not failure.is_regression:
            return [Finding("resume", "inconclusive", message)]
        return [Finding("resume", "fail", message, resumed.step, failure.rank, log=failure.log or None)]
    failures = []
    for step, rank, kind, name in resumed.differences:
        tensor = name if name and name not in resumed.values else None
        failures.append(Finding("resume", "fail", f"{restart}, {_astray(resumed, kind, name)}", step, rank, tensor))
    if resumed.on_loading:
        same = "it holds the same weights, optimizer state and learning rate"
    elif resumed.until is not None:
        same = f"its next save, before step {resumed.until}, is the unbroken run's"
    elif size:
        same = "the run loaded the same bits, and kept its data and schedule"
    else:
        same = "the run went on with the same bits"
    failures = [replace(each, miniature=resumed.in_miniature) for each in failures]
    return failures or [Finding("resume", "pass", f"{restart}, {same}")]


def _astray(resumed: Resumed, kind: str, name: str) -> str:
    if kind == "save":
        return (
            f"it does not save before step {resumed.until}, as the unbroken run does: a count of steps or epochs lost?"
        )
    if kind == "saved number":
        return f"its next save has {name} = {resumed.values[name]}: a count lost, or an epoch repeated?"
    return f"the {_label(kind, name)} differs: state lost?"


def _label(kind: str, name: str) -> str:
    return f"{kind} of {name}" if name else kind
