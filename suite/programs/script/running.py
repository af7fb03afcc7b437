"""A script on a rank: its watched steps, what it does before it would take another, and how it is stopped."""

from __future__ import annotations

import contextlib
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, NoReturn

import paddle

from suite.capture import groups, layers, taps
from suite.capture.holdings import Pairs
from suite.capture.inventory import Inventory
from suite.capture.reporter import Reporter
from suite.capture.script.epochs import Epochs
from suite.capture.script.evaluations import trains
from suite.capture.static import executor
from suite.capture.static.steps import StaticWatch
from suite.capture.taps import Taps
from suite.devices import kinds
from suite.errors import UnsupportedError
from suite.programs.script.entropy import Entropy
from suite.programs.script.failures import Failures
from suite.programs.script.memory_guard import MemoryGuard
from suite.schema.record import Effect, Note
from suite.trace.digests import digest

UNSEEN = "the script's steps cannot be seen: {}. A step is a backward pass, then an update by a paddle.optimizer class"
NO_RING = "Paddle cannot join a static program's ranks on a custom device. Use device=cpu"
UNSEEN_RUNS = 256
"""Of programs that take a backward pass and update nothing, before the first step."""
PINNED = "The seed that {} takes from the system or the clock was replaced by one that follows from `seed`."
UNSEEN_UPDATES = 3
"""Weights may move once or twice without a step, when they are broadcast or loaded."""


class Enough(BaseException):
    """Ends the script. As with KeyboardInterrupt, its `except Exception` lets this through, and `finally` runs."""


class Ending:
    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter
        self.stopped = False
        self._passes, self._moves, self._weights = 0, 0, ""
        self._conclude: Callable[[], None] = lambda: None
        self._deadline: float | None = None
        self._failures: Failures | None = None
        self._thread = threading.get_ident()

    def enough(self) -> NoReturn:
        """A script that catches the stop, with a bare `except`, is not asked twice."""
        if self.stopped:
            self._leave()
        self.stopped = True
        self._look_back()
        self.be_patient(self._conclude)
        raise Enough

    def _look_back(self) -> None:
        """A script that has already failed would say so only at its end, which it will not reach."""
        if self._failures is None and self._reporter.task.mode == "verified":
            self._failures = Failures(sys._current_frames()[self._thread])
            if self._failures.earlier:
                self._reporter.leave(f"had failed before it was stopped: {self._failures.earlier}")

    def note_later_failure(self) -> None:
        if self._failures and (later := self._failures.later):
            why = f"once the script had been stopped, {later}. To see if that was the cause, give it all of its steps"
            self._reporter.note(Note(Effect.UNVERIFIED, why, ("completion",)))

    def be_patient(self, conclude: Callable[[], None]) -> None:
        """The steps are taken. Whatever the script still does, it is given half of `timeout` between signs of life."""
        waiting, self._conclude = self._deadline is not None, conclude
        self._deadline = time.monotonic() + self._reporter.case.timeout / 2
        if not waiting:
            threading.Thread(target=self._wait, daemon=True).start()

    def renew(self) -> None:
        if self._deadline is not None:
            self.be_patient(self._conclude)

    def _wait(self) -> None:
        while (left := (self._deadline or 0) - time.monotonic()) > 0:
            time.sleep(left)
        self._leave()

    def _leave(self) -> NoReturn:
        self._look_back()
        self._conclude()
        self._reporter.leave()

    def cannot_watch(self, why: str) -> NoReturn:
        self._reporter.note(Note(Effect.UNVERIFIED, why, ("completion",)))
        self._reporter.leave()

    def look_out(self, taps: Taps, inventory: Inventory) -> None:
        """For a script that trains out of sight, which would otherwise run to its end."""

        def backward(*arguments: Any, **options: Any) -> None:
            self._passes += 1
            if self._reporter.step <= 0 and self._passes > 1 and self._passes.bit_count() == 1:
                held = [p for network in inventory.networks() for p in network.parameters() if not p.stop_gradient]
                then, self._weights = self._weights, digest(*(layers.array(p) for p in held if p._is_initialized()))
                self._moves += then not in ("", self._weights)
                if self._moves >= UNSEEN_UPDATES:
                    self.cannot_watch(UNSEEN.format("it changes its weights by other means"))

        for owner in paddle.Tensor, paddle.autograd:
            taps.precede(owner, "backward", backward)

    def raised(self, error: BaseException) -> None:
        if isinstance(error, UnsupportedError):  # a shim's limit
            self.cannot_watch(str(error))
        if not paddle.in_dynamic_mode() and kinds.is_custom(self._reporter.case.device) and self._reporter.step <= 0:
            self.cannot_watch(NO_RING)

    def without_update(self) -> None:
        """A static program has taken a backward pass."""
        self._passes, self._moves = self._passes + 1, self._moves + 1
        if self._reporter.step < 0 and self._passes == UNSEEN_RUNS:
            self.cannot_watch(UNSEEN.format("it changes its weights by other means"))

    def fell_short(self, taken: int, inventory: Inventory) -> NoReturn:
        """The script has ended well, with steps still to take."""
        why = f"The script ended after {taken} of {self._reporter.case.steps} steps: lower steps, or train for longer."
        if not taken:
            if not paddle.in_dynamic_mode() and not self._passes and self._reporter.step < 0:
                self.cannot_watch(UNSEEN.format("it gave Executor.run no program that trains"))
            if not self._passes:
                self.cannot_watch(UNSEEN.format("it ended without a backward pass in this process"))
            if self._moves or not inventory.optimizers:
                self.cannot_watch(UNSEEN.format("it changes its weights by other means"))
            why = "The script ended without taking a step: it never called step or minimize on its optimizer."
        self._reporter.note(Note(Effect.REMARK, why, ("completion",)))
        raise SystemExit(0)


class ScriptRun(taps.TapListener):
    """Passes the steps on to the watch. A verified script then runs on until it would train again, since the evaluation
    or the checkpoint that follows its last step belongs to that step.
    """

    def __init__(self, reporter: Reporter) -> None:
        self._reporter, self.ending = reporter, Ending(reporter)
        self.watch = StaticWatch(reporter, self._finished)
        self.inventory, self._step_inputs = self.watch.inventory, self.watch.step_inputs
        self.watching = True
        weighing = reporter.case.on_host and reporter.task.mode == "verified"
        self._guard = MemoryGuard(reporter.case, self.watch, self.ending.cannot_watch) if weighing else None
        self.epochs = Epochs(reporter, lambda: self.watch.taken, lambda: self._step_inputs.observations.saves)
        self.entropy = Entropy(reporter.case.seed, reporter.rank)

    def install(self) -> None:
        installed = self.watch.install(self)
        executor.install(self.watch.lasting.patches, self.run, self.ending.cannot_watch, self._reporter.verifying)
        self.watch.partition.install(installed.patches)
        if self._reporter.task.mode == "verified":
            self.ending.look_out(installed, self.inventory)
        if self._reporter.verifying or self._reporter.task.setup.shortening:
            self.epochs.install(installed.patches)
        if self._guard:
            self._guard.install(installed)

    def _finished(self) -> None:
        self.watching = False
        if self._reporter.task.mode != "verified":
            self.ending.enough()
        self.ending.be_patient(self.conclude)

    def returned(self) -> None:
        """The script has ended well. Under `steps=all` and in a miniature, that is where its steps end."""
        if self.watching and self.watch.taken and (self._reporter.case.to_end or self._reporter.task.setup.shortening):
            self.watching = False
        elif self.watching and self._reporter.verifying:
            self.ending.fell_short(self.watch.taken, self.inventory)

    def conclude(self) -> None:
        """Report what the script has done since its last step."""
        if self._reporter.task.mode == "verified" and not self.watching:
            self.ending.note_later_failure()
            self.epochs.conclude(not self.ending.stopped)
            self._reporter.control.send(self.watch.habits.conduct())
            for place in self.entropy.places():
                self._reporter.note(Note(Effect.REMARK, PINNED.format(place)))
            self.watch.sublayers.finish(self.inventory.named_networks, self._reporter.position, 1.0)
            self._reporter.concluded(self._step_inputs.conclusion())

    def run(self, run: executor.Run) -> taps.Scope:
        """Of a static program."""
        self.epochs.forward(training := bool(run.graph.updates or run.graph.backward))
        if training:
            self.epochs.backward(self.watching)
        if run.graph.updates and self.watching:
            return self.watch.training(run)
        if run.graph.updates or self.ending.stopped:
            self.ending.enough()
        if run.graph.obstacle and self.watching:  # none of its updates could be read
            self.ending.cannot_watch(run.graph.obstacle)
        if run.graph.backward:
            self.ending.without_update()
        self._reporter.progress()
        self.ending.renew()
        return self.watch.evaluating(run)

    @property
    def _late(self) -> bool:
        return self._reporter.late and self.watching

    def forward(self, layer: Any, inputs: Any) -> taps.Scope:
        if self._late:
            scope = self.watch.late_forward(layer)
            if self.watching:  # unless that has ended the last step
                return scope
        if self.watching and paddle.is_grad_enabled():
            self.watch.cutter.close_if_updated()
        self.epochs.forward(trains(layer))
        if self.watching:
            return self.watch.forward(layer, inputs)
        # A pipeline's stages wait for each other, so they can stop only where all of them get to.
        if self.ending.stopped or (trains(layer) and groups.mesh()["pp"] == 1):
            self.ending.enough()
        self._reporter.progress()
        self.ending.renew()
        return self._step_inputs.forward(layer, inputs)

    def scaled(self, scaler: Any, loss: paddle.Tensor) -> None:
        self.watch.scaled(scaler, loss)

    def backward(self, roots: Any, seeded: bool) -> taps.Scope:
        if self._late:
            self.watch.read_loss(roots, seeded)
            return taps.NOTHING
        if self._guard:
            self._guard.backward()
        self.epochs.backward(self.watching, self._step_inputs.step.samples)
        if self.watching:
            return self.watch.backward(roots, seeded)
        if self.ending.stopped:
            self.ending.enough()
        self._step_inputs.backward(False)
        return contextlib.nullcontext()

    def update(self, optimizer: Any, scaler: Any) -> taps.Scope:
        if not self.watching or self.ending.stopped:
            self.ending.enough()
        return (self.watch.late_update if self._late else self.watch.update)(optimizer, scaler)

    def receive(self, optimizer: Any, pairs: Pairs) -> taps.Scope:
        return self.watch.receive(optimizer, pairs) if self.watching and not self._late else taps.NOTHING

    def clipped(self, optimizer: Any, pairs: Pairs) -> None:
        if self.watching:
            self.watch.clipped(optimizer, pairs)
