"""The job in miniature: a script once more, with short data sets, through its later epochs, evaluations and saves."""

from __future__ import annotations

from dataclasses import replace

from suite import checks
from suite.checks.common import complete
from suite.gate import alike, shortening, verify
from suite.gate.version import Machine, Version
from suite.schema.course import Shortening
from suite.schema.record import Effect, Note, Record

MOST_STEPS = 16
"""For each of `verify.epochs`."""
NO_EPOCHS = (
    "The script has no epochs to shorten: no data set of known length feeds its training. "
    "model.miniature_args can bring its evaluations and saves forward."
)


def followed(record: Record, ours: Version, machine: Machine) -> tuple[Record, verify.Finished | None]:
    """The record with its miniature, and that launch. A case that is wrong already gets none."""
    case, courses = record.case, [rank.course for rank in record.ranks]
    if not (case.is_script and case.verify.epochs and complete(record)) or _is_wrong(record):
        return record, None
    shards = len({rank.position.shard for rank in record.ranks})
    plan, brought_forward = shortening.planned(courses, shards), case.model.options.get("miniature_args")
    steps = min(shortening.steps(plan, case.verify.epochs), MOST_STEPS * case.verify.epochs)
    if brought_forward or (not steps and any(course.evaluations for course in courses)):
        steps = max(steps, min(case.steps, MOST_STEPS * case.verify.epochs))
    if not steps:
        return replace(record, notes=[*record.notes, Note(Effect.REMARK, NO_EPOCHS)]), None
    ours = alike.version(record, ours)
    small, finished = verify.verified(_shortened(ours, plan, steps), machine)
    courses = [rank.course for rank in small.ranks]
    if not shortening.was_followed(plan := shortening.with_evaluations(plan, courses, shards), courses):
        small, finished = verify.verified(_shortened(ours, plan, steps), machine)  # it met a set only after step 0
    return replace(record, miniature=small), finished


def _is_wrong(record: Record) -> bool:
    return any(each.status == "fail" for each in checks.of_training(record))


def _shortened(version: Version, plan: Shortening, steps: int) -> Version:
    case, setup = version.case, replace(version.inspected.setup, shortening=plan)
    case = replace(case.first(steps), steps=steps, verify=replace(case.verify, steps=None, every=None))
    return replace(version, case=case, inspected=replace(version.inspected, setup=setup))
