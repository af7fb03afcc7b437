"""A script in one of the launches of `verify.resume`: unbroken, interrupted after a save, or resumed."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
import paddle

from suite.capture import taps
from suite.capture.holdings import Holdings, Pairs
from suite.capture.reporter import Reporter
from suite.capture.script import resume_points, tape
from suite.capture.script.evaluations import trains
from suite.capture.script.observations import arrays
from suite.capture.script.saves import Saves
from suite.capture.script.steps import Cutter
from suite.capture.static import executor
from suite.capture.static.partition import Partition
from suite.devices import generator
from suite.patches import Patches
from suite.schema.messages import Checkpoint, Leg, Marked, Marks
from suite.trace.arrays import Array
from suite.trace.digests import digest
from suite.trace.steps import Local


class ResumeRun(taps.TapListener):
    def __init__(self, reporter: Reporter, leg: Leg) -> None:
        super().__init__()
        self._reporter, self._leg = reporter, leg
        self._holdings, self._cutter = Holdings(self.inventory), Cutter(self.inventory, self._step_ends)
        self._tape = tape.Tape(leg.records, reporter.task.checkpoint, leg.cues[reporter.rank] if leg.cues else {})
        self._saves, self._partition = Saves(self._shapes), Partition()
        self._marks: Marks = {}
        self._inputs: list[Array] = []
        self._updates = 0
        self._static: executor.Run | None = None
        reporter.step = 0

    def install(self) -> None:
        installed = taps.install(self)
        self._tape.install(installed)
        self._saves.install(installed.patches)
        self._partition.install(installed.patches)
        executor.install(installed.patches, self._run, self._reporter.leave, verifying=False)

    def _shapes(self) -> set[tuple[int, ...]]:
        held = self._static.held() if self._static else self.inventory.trained()
        return {tuple(each.shape) for each in held.values()}

    def _step_ends(self) -> None:
        self._reporter.step += 1

    def _hold(self, held: Local) -> None:
        self._marks = resume_points.of(held, bool(self._reporter.case.verify.resume_world_size)) | self._marks

    @contextlib.contextmanager
    def forward(self, layer: Any, inputs: Any) -> Iterator[None]:
        self._reporter.progress()
        if paddle.is_grad_enabled():
            self._cutter.close_if_updated()
        if trains(layer):
            self._tape.through(tape.FORWARD)
            self._fed(list(arrays(inputs)))
            if self.inventory.optimizers and not self._marks:
                trained = self.inventory.trained()
                rest = self._holdings.values({n: t for n, t in self.inventory.everything().items() if n not in trained})
                self._marks = {("buffer", name): each for (_, name), each in resume_points.of(rest, False).items()}
            self._marks.setdefault(("random state", ""), digest(np.frombuffer(generator.state(), np.uint8)))
        yield

    def _fed(self, inputs: list[Array]) -> None:
        self._inputs += inputs
        self._tape.sizes |= {len(each) for each in inputs if each.ndim}

    @contextlib.contextmanager
    def update(self, optimizer: Any, scaler: Any) -> Iterator[None]:
        with self._cutter.update(optimizer):
            step = self._reporter.step
            if scaler is not None and scaler.is_enable():
                self._marks["loss scale", ""] = repr(scaler._scale.item())
            self._hold(self._holdings.values(self.inventory.trained()))
            yield
        self._updated(step)

    @contextlib.contextmanager
    def receive(self, optimizer: Any, pairs: Pairs) -> Iterator[None]:
        self._holdings.gradients(pairs)  # it tells which weights the optimizer's state belongs to
        self._hold(self._holdings.state(optimizer))
        if name := self.inventory.optimizer_name(optimizer):
            self._marks["learning rate", name] = repr(float(np.float32(optimizer.get_lr())))
            if hasattr(schedule := optimizer._learning_rate, "last_epoch"):
                self._marks["schedule", name] = "begun" if schedule.last_epoch > 0 else "at its start"
        # Paddle creates an optimizer's state, and fills it from a checkpoint, only inside its first step.
        with Patches("capture") as patches:
            patches.after(optimizer, "_create_accumulators")(lambda: self._hold(self._holdings.state(optimizer)))
            yield

    @contextlib.contextmanager
    def _run(self, run: executor.Run) -> Iterator[None]:
        """Of a static program."""
        self._reporter.progress()
        if run.graph.updates:
            self._static, own = run, {name: np.array(value) for name, value in run.feed.items()}
            if (fed := self._tape.through("feed", lambda: own)) is not own:
                run.feed_again(fed)
            self._fed([fed[name] for name in sorted(fed)])
            self._hold(self._partition.placed(run.held()))
            self._marks |= {("learning rate", name): repr(float(rate)) for name, rate in run.rates().items()}
        yield
        if run.graph.updates and run.updated:
            self._step_ends()
            self._updated(self._reporter.step - 1)

    def _updated(self, step: int) -> None:
        self._marks["place in the data", ""] = digest(*self._inputs)
        self._mark(step)
        self._tape.through(tape.UPDATE)
        self._updates += 1
        if step >= self._leg.step or self._updates > self._leg.update:
            self._stop()
            threading.Event().wait()  # to be killed, as a job is: no `finally` of the script's saves once more

    def _mark(self, step: int, ended: bool = False) -> None:
        self._reporter.control.send(Marked(step, self._marks, self._saves.take(), dict(self._tape.taken), ended))
        self._marks, self._inputs = {}, []

    def _stop(self) -> None:
        self._reporter.control.send(Checkpoint(self._tape.recorded()))

    def ended(self) -> None:
        """The script has come to its end."""
        self._cutter.close_if_updated()
        if self._static:
            self._hold(self._partition.placed(self._static.held()))
        self._hold(self._holdings.values(self.inventory.trained()))
        for optimizer in self.inventory.optimizers:
            self._hold(self._holdings.state(optimizer))
        self._mark(self._reporter.step, ended=True)
        self._stop()
