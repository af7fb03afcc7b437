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
from suite.schema.course import Course, Shortening
from suite.schema.record import Effect, Note, Record
from suite.trace.mesh import Mesh

MOST_STEPS = 16
"""For each of `verify.epochs`."""
LEAST_STEPS = 12
"""Where what it waits for does not come at an epoch's end."""
LEAST_SECONDS = 30
"""That it may take in all, if a quarter of `timeout` is less."""
MOST_CONFIRMED = 2048
"""Samples of an evaluation. Among more, one that is counted twice may not show in the digits that are logged."""
NO_EPOCHS = f"no data set with an end feeds the training, so there are no epochs to shorten. Try {ARGUMENTS}"


def followed(record: Record, first: verify.Finished, machine: Machine) -> tuple[Record, verify.Finished | None]:
    """The record with its miniature, and that launch. A case that is wrong already gets none."""
    case, courses = record.case, _courses(record)
    if not (case.is_script and case.verify.epochs and complete(record)) or is_wrong(record):
        return record, None
    shards, most = len(record.leaders()), min(MOST_STEPS * case.verify.epochs, SHORT)
    plan = shortening.planned(courses, shards)
    steps = min(shortening.steps(plan, courses, case.verify.epochs), most)
    if case.model.options.get("miniature_args") or (not steps and any(course.evaluations for course in courses)):
        steps = max(steps, min(max(case.steps, LEAST_STEPS), most))
    if not steps:
        return _not_applicable(record, NO_EPOCHS), None
    usual = first.launch.seconds * max(1, steps / case.verified_steps)
    plan = replace(plan, steps=steps, seconds=round(max(LEAST_SECONDS, case.timeout / 4, 3 * usual)))
    ours = alike.version(record, first.version)
    small, finished = verify.verified(shortened(ours, plan), machine)
    if better := shortening.corrected(plan, _courses(small), shards):
        small, finished = verify.verified(shortened(ours, plan := better), machine)
    if _may_need_whole_sets(small) and (whole := shortening.with_whole_evaluations(plan, _courses(small))):
        again = verify.verified(shortened(ours, whole), machine)
        small, finished = again if complete(again[0]) else (small, finished)
    return replace(record, miniature=_explained(small, record, ours, plan, machine)), finished


def _courses(record: Record) -> list[Course]:
    return [rank.course for rank in record.ranks]


def _may_need_whole_sets(small: Record) -> bool:
    """A script may know its test set's real length in other ways, and trim the padding or match labels by that."""
    if small.failure:
        return small.failure.kind == "crashed" and small.failure.is_regression
    evaluated = [each for own in _courses(small) for each in own.feeders if not each.trains]
    failed = {each.check for each in checks.of_training(small) if each.status == "fail"}
    return failed == {"evaluation"} and all(each.length <= MOST_CONFIRMED for each in evaluated)


def is_wrong(record: Record) -> bool:
    return any(each.status == "fail" for each in checks.of_training(record))


def shortened(version: Version, plan: Shortening | None) -> Version:
    if plan is None:
        return version
    case = version.case.first(plan.steps)
    case = replace(case, steps=plan.steps, verify=replace(case.verify, steps=None))
    settings = version.settings | {ARGUMENTS: concealed(case.model.options.get("miniature_args"))}
    return replace(version.with_setup(shortening=plan), case=case, settings=settings)


def _explained(small: Record, record: Record, ours: Version, plan: Shortening, machine: Machine) -> Record:
    """A crash or a hang is a fault only if the script, with epochs as short, gets through them alone."""
    failure = small.failure
    if failure and failure.kind in ("overdue", "unsupported"):
        return _not_applicable(small, failure.message)
    if (failure and (failure.kind == "skipped" or not failure.is_regression)) or complete(small):
        return small
    why = f", as {failure.message}" if failure else ""
    if len({each.batches for own in plan.training for each in own}) > 1:  # it may even them out by the real length
        real = Shortening(steps=shortening.epoch([own.feeders for own in _courses(record)]) + 1, seconds=plan.seconds)
        if _gets_through(shortened(ours, real), machine.doing(machine.purpose, "whole-")):
            return _not_applicable(small, f"the script gets through a real epoch, but not through a short one{why}")
    if small.case.world_size > 1:
        case = replace(ours.case, world_size=1, mesh=Mesh(), launcher=replace(ours.case.launcher, nodes=[]))
        # A set that no rank had is the whole of their shares, and stays whole.
        one = shortened(replace(ours, case=case), replace(plan, unit=0).for_one_process(only_by_hand=False))
        if _gets_through(one, machine.doing(machine.purpose, "alone-")):
            return small
    return _not_applicable(small, f"the script cannot live with short data sets, even alone{why}")


def _gets_through(version: Version, machine: Machine) -> bool:
    return complete(verify.launched(version, machine, "verified", ["rank"]).record())


def _not_applicable(record: Record, why: str) -> Record:
    return record.with_notes(Note(Effect.NOT_APPLICABLE, why, (PART,)))
