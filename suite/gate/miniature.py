"""The job in miniature: a script once more, with short data sets, through its later epochs, evaluations and saves."""

from __future__ import annotations

from dataclasses import replace

from suite import checks
from suite.checks.common import complete
from suite.checks.drift.miniatures import ARGUMENTS
from suite.checks.miniature import PART
from suite.gate import alike, shortening, verify
from suite.gate.version import Machine, Version
from suite.redaction import concealed
from suite.schema.case import SHORT
from suite.schema.course import Shortening
from suite.schema.record import Effect, Note, Record
from suite.trace.mesh import Mesh

MOST_STEPS = 16
"""For each of `verify.epochs`."""
LEAST_SECONDS = 30
"""That it may take in all, if a quarter of `timeout` is less."""
NO_EPOCHS = f"no data set with an end feeds the training, so there are no epochs to shorten. Try {ARGUMENTS}"


def followed(record: Record, first: verify.Finished, machine: Machine) -> tuple[Record, verify.Finished | None]:
    """The record with its miniature, and that launch. A case that is wrong already gets none."""
    case, courses = record.case, [rank.course for rank in record.ranks]
    if not (case.is_script and case.verify.epochs and complete(record)) or is_wrong(record):
        return record, None
    shards, most = len({rank.position.shard for rank in record.ranks}), min(MOST_STEPS * case.verify.epochs, SHORT)
    plan = shortening.planned(courses, shards)
    steps = min(shortening.steps(plan, case.verify.epochs), most)
    if case.model.options.get("miniature_args") or (not steps and any(course.evaluations for course in courses)):
        steps = max(steps, min(case.steps, most))
    if not steps:
        return _not_applicable(record, NO_EPOCHS), None
    usual = first.launch.seconds * max(1, steps / case.verified_steps)
    plan = replace(plan, steps=steps, seconds=round(max(LEAST_SECONDS, case.timeout / 4, 3 * usual)))
    ours = alike.version(record, first.version)
    small, finished = verify.verified(shortened(ours, plan), machine)
    courses = [rank.course for rank in small.ranks]
    if not shortening.was_followed(plan := shortening.with_evaluations(plan, courses, shards), courses):
        small, finished = verify.verified(shortened(ours, plan), machine)  # it has sets that the first steps do not
    return replace(record, miniature=_explained(small, ours, plan, machine)), finished


def is_wrong(record: Record) -> bool:
    return any(each.status == "fail" for each in checks.of_training(record))


def shortened(version: Version, plan: Shortening | None) -> Version:
    if plan is None:
        return version
    case, setup = version.case.first(plan.steps), replace(version.inspected.setup, shortening=plan)
    case = replace(case, steps=plan.steps, verify=replace(case.verify, steps=None))
    settings = version.settings | {ARGUMENTS: concealed(case.model.options.get("miniature_args"))}
    return replace(version, case=case, inspected=replace(version.inspected, setup=setup), settings=settings)


def _explained(small: Record, ours: Version, plan: Shortening, machine: Machine) -> Record:
    """A crash or a hang is a fault only if the script, with epochs as short, gets through them alone."""
    failure = small.failure
    if failure and failure.kind in ("overdue", "unsupported"):
        return _not_applicable(small, failure.message)
    if (failure and (failure.kind == "skipped" or not failure.is_regression)) or complete(small):
        return small
    if small.case.world_size > 1:
        case = replace(ours.case, world_size=1, mesh=Mesh(), launcher=replace(ours.case.launcher, nodes=[]))
        one = shortened(replace(ours, case=case), shortening.alone(plan))
        if complete(verify.launched(one, machine.doing(machine.purpose, "alone-"), "verified", ["rank"]).record()):
            return small
    why = f", as {failure.message}" if failure else ""
    return _not_applicable(small, f"the script cannot live with short data sets, even alone{why}")


def _not_applicable(record: Record, why: str) -> Record:
    return replace(record, notes=[*record.notes, Note(Effect.NOT_APPLICABLE, why, (PART,))])
