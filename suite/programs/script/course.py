"""A script's course on a rank: its watched steps, then what it does before it would take another."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import paddle

from suite.capture import groups, taps
from suite.capture.holdings import Pairs
from suite.capture.marks import Marks
from suite.capture.reporter import Reporter
from suite.capture.script_account import trains
from suite.capture.script_watch import ScriptWatch
from suite.programs.script.ending import Ending
from suite.programs.script.scales import Scales
from suite.trace.scripts import ScriptStep


class Course(taps.Listener):
    """Passes the steps on to the watch. A verified script then runs on until it would train again, since the evaluation
    or the checkpoint that follows its last step belongs to that step. A resumed one is stopped after its first update.
    """

    def __init__(self, reporter: Reporter) -> None:
        self._reporter, self.ending = reporter, Ending(reporter)
        self.watch = ScriptWatch(reporter, self._finished)
        self.inventory, self._account = self.watch.inventory, self.watch.account
        marking = reporter.case.verify.resume and reporter.verifying
        self._marks = Marks(self.inventory, self.watch.holdings, self._account) if marking else None
        self.watching = reporter.task.mode != "resumed"
        weighing = reporter.case.on_host and reporter.task.mode == "verified"
        self._scales = Scales(reporter.case, self.watch, self.ending.cannot_watch) if weighing else None
        self._updates = 0

    def install(self) -> None:
        installed = self.watch.install(self)
        if self._reporter.task.mode == "verified":
            self.ending.look_out(installed, self.inventory)
        if self._scales:
            self._scales.install(installed)

    def _finished(self) -> None:
        self.watching = False
        if self._reporter.task.mode != "verified":
            self.ending.enough()
        self.ending.be_patient(self.conclude)

    def conclude(self) -> None:
        """Report what the script has done since its last step."""
        if self._reporter.task.mode == "verified" and not self.watching:
            self._reporter.concluded(ScriptStep(observed=self._account.observations.take_step()))
            if self._marks and not self.ending.stopped:
                self._marks.holding()
                self._reporter.control.send(self._marks.take(self._updates))

    def forward(self, layer: Any, inputs: Any) -> taps.Scope:
        if self.watching and paddle.is_grad_enabled():
            self.watch.cutter.close_if_updated()
        if self.watching:
            return self.watch.forward(layer, inputs)
        # A pipeline's stages wait for each other, so they can stop only where all of them get to.
        if self.ending.stopped or (trains(layer) and not self._marks and groups.mesh()["pp"] == 1):
            self.ending.enough()
        self._reporter.progress()
        self.ending.renew()
        return self._account.forward(layer, inputs)

    def scaled(self, scaler: Any, loss: paddle.Tensor) -> None:
        self.watch.scaled(scaler, loss)

    def backward(self, roots: Any, seeded: bool) -> taps.Scope:
        if self._scales:
            self._scales.backward()
        if self.watching:
            return self.watch.backward(roots, seeded)
        if self.ending.stopped:
            self.ending.enough()
        self._account.backward(False)
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def update(self, optimizer: Any, scaler: Any) -> Iterator[None]:
        watching = self.watching
        if not (watching or self._marks) or self.ending.stopped:
            self.ending.enough()
        with self.watch.update(optimizer, scaler) if watching else contextlib.nullcontext():
            yield
            if self._marks:
                self._reporter.control.send(self._marks.take(self._updates))
                self._updates += 1
        if not watching:
            self.ending.enough()

    @contextlib.contextmanager
    def receive(self, optimizer: Any, pairs: Pairs) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if self.watching:
                stack.enter_context(self.watch.receive(optimizer, pairs))
            elif self._marks:
                self.watch.holdings.gradients(pairs)  # it tells which weights the optimizer's state belongs to
            if self._marks:
                stack.enter_context(self._marks.receiving(optimizer, self.watch.rate_name(optimizer)))
            yield

    def clipped(self, optimizer: Any, pairs: Pairs) -> None:
        if self.watching:
            self.watch.clipped(optimizer, pairs)
