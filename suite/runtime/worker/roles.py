"""What each kind of worker does."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import paddle

from suite import compat
from suite.channel import Channel
from suite.devices import local
from suite.errors import UnsupportedError, UsageError
from suite.messages import Inspected, Progress, Remark, Role, Task
from suite.record import BEFORE_TRAINING, Promise
from suite.reference import twin
from suite.reference.anchored import Anchored
from suite.reference.observed import Observed
from suite.runtime.worker import diagnosis
from suite.training import collectives, components, precision, seeding, workloads
from suite.training.loop import Loop
from suite.training.problem import Problem
from suite.training.stream import Inbox


@dataclass(frozen=True)
class Assignment:
    task: Task
    rank: int
    control: Channel
    scratch: Path

    def alive(self) -> None:
        self.control.send(Progress(0, 0))

    def plain_problem(self) -> Problem:
        """For a process outside the group."""
        local.select(self.task.case, exact=True)
        paddle.set_default_dtype(precision.dtype(self.task.case))
        collectives.alone()
        np.seterr(all="ignore")  # a run's NaN is for the checks to report
        if not self.task.promise.dropout:
            seeding.disable_dropout()
        return workloads.load(self.task.case, self.task.pool)


def rank(given: Assignment) -> None:
    task, case = given.task, given.task.case
    local.select(case, exact=task.verifying)
    paddle.set_default_dtype(precision.dtype(case))
    compat.apply(task.promise.shims)
    if task.verifying and not task.promise.dropout:
        seeding.disable_dropout()
    if task.verifying and task.promise.reference == "per_shard" and case.mesh.dp > 1:
        collectives.watch(lambda call: given.control.send(Remark("collective", call)))
    if given.rank > 0:
        collectives.connect_patiently(lambda: given.control.send(Progress(BEFORE_TRAINING, 1)))
    if task.mode == "diagnosis":
        for remark in diagnosis.collectives():
            given.control.send(remark)
        return
    strategy = workloads.load(case, task.pool).strategy()
    loop = Loop(task, given.rank, given.control, strategy, given.scratch)
    if case.fault:
        components.build("fault", case.fault).install(strategy, loop)
    loop.run()


def reference(given: Assignment) -> None:
    case = given.task.case
    with contextlib.closing(Inbox(case.launcher.host, case.world_size)) as inbox:
        given.control.send(inbox.listener.address)
        _compare(given, inbox)


def _compare(given: Assignment, inbox: Inbox) -> None:
    case, promise, problem = given.task.case, given.task.promise, given.plain_problem()
    verifier: Any = Observed(case) if promise.reference == "observed" else Anchored(problem, promise, given.alive)
    before = None
    for now in inbox:
        if now.step is None:
            given.control.send(verifier.evaluation(now))
        elif now.step != BEFORE_TRAINING:
            given.control.send(verifier.step(before, now))
        before = now


def free_twin(given: Assignment) -> None:
    os.nice(5)  # the ranks and the reference wait for each other, and nobody waits for the twin
    for step in twin.run(given.plain_problem(), given.task.promise, given.alive):
        given.control.send(step)


def inspector(given: Assignment) -> None:
    try:
        problem = given.plain_problem()
        problem.examine()
        strategy = problem.strategy()
        if given.task.case.fault:
            components.build("fault", given.task.case.fault).admit(strategy)
        found = Inspected(_settled(problem, problem.qualify(strategy.promise())), problem.input_shape())
    except UnsupportedError as error:
        found = Inspected(unsupported=str(error))
    except UsageError as error:
        found = Inspected(refused=str(error))
    given.control.send(found)


def _settled(problem: Problem, promise: Promise) -> Promise:
    """The strategy's promise, with what the model and the user add to it."""
    case = problem.case
    chosen = problem.reference if case.verify.reference == "auto" else case.verify.reference
    if chosen not in ("per_shard", "global_batch", "none"):
        raise UsageError(f"The model's reference must be per_shard, global_batch or none, not {chosen!r}.")
    if chosen == "none" or (chosen == "global_batch" and promise.reference == "per_shard"):
        promise = replace(promise, reference=chosen)  # type: ignore[arg-type]
    if promise.reference == "global_batch":
        promise = replace(promise, same_arithmetic=False, dropout=False)
    if case.device == "gpu":
        promise = replace(promise, same_arithmetic=False)  # a static or fused kernel need not match the eager one
    return replace(promise, shims=compat.in_use(case, promise.shims))


ROLES: dict[Role, Callable[[Assignment], None]] = {
    "rank": rank,
    "reference": reference,
    "twin": free_twin,
    "inspector": inspector,
}
