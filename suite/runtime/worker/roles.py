"""What each kind of worker does."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import os
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NoReturn

import numpy as np
import paddle

from suite import shims
from suite.capture import collectives, in_flight, jitter
from suite.capture.flight_recorder import FlightRecorder
from suite.capture.offloading import Offloader
from suite.capture.reporter import Reporter
from suite.capture.sublayers import SublayerTap
from suite.checks.limits import Tolerance
from suite.devices import attention, local, running_variance
from suite.devices.virtual import streams
from suite.errors import UnsupportedError, UsageError
from suite.patches import Patches
from suite.programs import loading
from suite.programs.program import Program, Strategy
from suite.programs.script import widening
from suite.programs.script.program import ScriptProgram
from suite.reference.base import Connections
from suite.reference.model import helpers, perturbed, updaters
from suite.reference.model.replay import Replay
from suite.runtime.worker import assumptions, device_trial, rendezvous
from suite.schema.messages import Called, Inquiry, Inspected, Progress, Role, Summon, Task
from suite.schema.record import BEFORE_TRAINING, Failure
from suite.trace.channel import Address, Channel
from suite.trace.stream import Inbox
from suite.workloads import components, precision, seeding
from suite.workloads.model import ModelWorkload


@dataclass(frozen=True)
class Assignment:
    task: Task
    rank: int
    control: Channel
    scratch: Path
    leave: Callable[..., NoReturn]
    """Ends the worker at once, as one that has done its task, or with the error that it is given."""

    @functools.cached_property
    def alive(self) -> Callable[[], None]:
        """Tells the controller that work goes on. Each message wakes two of its threads, so not too often."""
        pause, last = min(1.0, self.task.case.timeout / 20), -math.inf

        def tell() -> None:
            nonlocal last
            if (now := time.monotonic()) - last > pause:
                last = now
                self.control.send(Progress(0, 0))

        return tell

    def summon(self, address: Address, count: int) -> None:
        self.control.send(Summon(address, count))

    def inquire(self, address: Address, overdue: bool) -> Failure | None:
        self.control.send(Inquiry(address, overdue))
        return self.control.receive()

    def connections(self) -> Connections:
        case, setup, send = self.task.case, self.task.setup, self.control.send
        sublayers = SublayerTap(self.task.watched, send) if self.task.watched else None
        branches = functools.cache(lambda: helpers.summon(case, send, self.alive))
        tolerance = Tolerance(case.precision, setup.arithmetic)
        return Connections(
            case, setup, tolerance, self.alive, send, self.summon, self.inquire, send, sublayers, branches
        )

    def prepare(self, exact: bool) -> None:
        """`exact` asks for kernels and dropout that another process can repeat."""
        local.select(self.task.case, exact)
        paddle.set_default_dtype(precision.dtype(self.task.case))
        wider = self.task.setup.arithmetic.widened
        if self.task.case.device != "cpu" or self.task.case.verify.device == "cpu":
            attention.supply(Patches("attention where it has no kernel"), in_float32=bool(wider))
        if exact and not self.task.setup.reference.dropout:
            seeding.disable_dropout()
        if wider:
            shims.apply(shims.in_use(self.task.case, ["embedding_fp64"]))
            widening.install(wider)

    def program_alone(self) -> Program:
        """For a process outside the group."""
        self.prepare(exact=True)
        if self.task.offloads and self.task.case.device != "cpu":
            Offloader(local.place(self.task.case)).install()
        collectives.alone()
        streams.ignore_races()
        case, setup = self.task.case, self.task.setup
        if setup.traits.shared_buffers or setup.arithmetic.unbiased_variance:
            unbiased = not setup.traits.shared_buffers
            running_variance.follow(Patches("the ranks' running variance"), lambda variance: unbiased)
        np.seterr(all="ignore")  # a run's NaN is for the checks to report
        return loading.load(case, self.task.pool)

    def replay(self) -> Replay:
        program = self.program_alone()
        assert isinstance(program, Strategy)
        return Replay(program.workload, self.task.setup.reference, self.alive)


def rank(given: Assignment) -> None:
    task, case = given.task, given.task.case
    given.prepare(exact=task.verifying or bool(task.assumption))
    telling = task.verifying and task.setup.traits.shims_on_offer
    shims.apply(task.setup.shims, (lambda shim: given.control.send(Called(shim))) if telling else None)
    rendezvous.hasten(given.rank == 0, lambda: given.control.send(Progress(BEFORE_TRAINING, 1)))
    if task.mode == "trial":
        usual = itertools.chain(device_trial.collectives(), assumptions.listed())
        for message in [assumptions.tried(task.assumption, case)] if task.assumption else usual:
            given.control.send(message)
        return
    if task.verifying:
        FlightRecorder(given.scratch, given.rank).install()
    if task.perturbation:
        jitter.install(task.perturbation)
    if task.stirred:
        jitter.stir()
    if task.verifying and case.device != "cpu":
        in_flight.follow()
    program = loading.load(case, task.pool)
    reporter = Reporter(task, given.rank, given.control, given.scratch, given.leave)
    if case.fault:
        components.build("fault", case.fault).install(program, reporter)
    reporter.progress()
    program.run(reporter)
    reporter.close()


def reference(given: Assignment) -> None:
    case, send = given.task.case, given.control.send
    others = updaters.Updaters(case, send, given.alive) if given.task.spreads_updates else None
    inbox = Inbox(case.launcher.host, case.world_size, *((others.share, others.inboxes) if others else ()))
    with contextlib.closing(inbox):
        send(inbox.listener.address)
        connections = replace(given.connections(), updaters=others, evaluated=send)
        trace = inbox.whole() if given.task.takes_turns else inbox
        if given.task.takes_turns:
            given.control.receive()  # the ranks have gone
        for compared in given.program_alone().reference(connections).compare(trace):
            given.control.send(compared)


def copy(given: Assignment) -> None:
    assert given.task.reference
    program = given.program_alone()
    assert isinstance(program, ScriptProgram)
    shims.apply(given.task.setup.shims)
    with contextlib.closing(Channel.connect(given.task.reference)) as channel:  # the reference then asks what happened
        program.run_alone(channel, given.leave, given.task)


def helper(given: Assignment) -> None:
    assert given.task.reference
    helpers.serve(given.replay(), given.task.reference, given.rank)


def updater(given: Assignment) -> None:
    assert given.task.reference
    updaters.serve(given.replay, given.task.case, given.task.reference, given.rank)


def perturbed_run(given: Assignment, sign: int) -> None:
    os.nice(5)  # the next case's ranks may have started, and their steps are timed
    program = given.program_alone()
    assert isinstance(program, Strategy)
    for step in perturbed.run(program.workload, given.connections(), [sign]):
        given.control.send(step)


def inspector(given: Assignment) -> None:
    case = given.task.case
    try:
        program = given.program_alone()
        if case.fault:
            components.build("fault", case.fault).admit(program)
        reshards = program.reshards and hasattr(paddle.distributed, "ShardedWeight")
        if case.verify.resume_world_size and not (reshards or isinstance(program, ScriptProgram)):
            raise UnsupportedError("verify.resume_world_size needs a built-in eager strategy, and Paddle 3.2 or later.")
        setup = program.inspect()
        if not case.on_host:  # a static or fused kernel need not match the eager one
            setup = replace(setup, arithmetic=replace(setup.arithmetic, same=False))
        if case.verify.device == "cpu" and running_variance.is_unbiased():
            setup = replace(setup, arithmetic=replace(setup.arithmetic, unbiased_variance=True))
        found = Inspected(replace(setup, shims=shims.in_use(case, setup.shims)), program.input_shape())
        if isinstance(program, Strategy):
            workload = program.workload
            found = replace(found, small=workload.is_small(), workload=isinstance(workload, ModelWorkload))
    except UnsupportedError as error:
        found = Inspected(unsupported=str(error))
    except UsageError as error:
        found = Inspected(refused=str(error))
    given.control.send(found)


ROLES: dict[Role, Callable[[Assignment], None]] = {
    "rank": rank,
    "reference": reference,
    "copy": copy,
    "helper": helper,
    "updater": updater,
    "perturbed": functools.partial(perturbed_run, sign=1),
    "mirrored": functools.partial(perturbed_run, sign=-1),
    "inspector": inspector,
}
