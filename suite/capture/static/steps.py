"""Watches a script that may train eagerly or not. A static step ends with the run that updates."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

import numpy as np

from suite.capture import groups, jitter
from suite.capture.reporter import Reporter
from suite.capture.script import generators
from suite.capture.script.steps import ScriptWatch
from suite.capture.static.executor import Run
from suite.capture.static.graph import kept
from suite.capture.static.partition import Partition
from suite.schema.record import Effect, Note
from suite.trace.arrays import keyed, nudged
from suite.trace.digests import digest
from suite.trace.formats import EPSILON
from suite.trace.kinds import Kind
from suite.trace.steps import Local, ProgramRun, ScriptStep

HALF = "the static program computes in mixed precision, which a copy cannot follow. Gate it in float32"
RAGGED = "the program is fed sequences with levels of detail (LoD), which a copy cannot be given. Pad them"
SPLIT = "one program updates with gradients that another has computed. Do both in one"
MICRO_BATCHES = "a run of several micro-batches keeps only the last one's dropout masks. Gate it without dropout"
NOT_WIDER = "a static program keeps the precision that it was built in"
NOTES = (
    Note(Effect.NOT_APPLICABLE, "a static program exchanges its gradients within its run", ("reduction",)),
    Note(Effect.NOT_APPLICABLE, "a static program calls no layers", ("diagnosis",)),
    Note(Effect.NOT_APPLICABLE, "a copy is not given a static program's weights when it evaluates", ("evaluation",)),
)


class StaticWatch(ScriptWatch):
    def __init__(self, reporter: Reporter, finished: Callable[[], None]) -> None:
        super().__init__(reporter, finished)
        self.partition = Partition()
        self.latest: Run | None = None
        """Of those that train."""
        self._step, self._start, self._run_losses = ScriptStep(all_written=False), Local(), list[float]()

    def _open(self) -> None:
        if not self.latest:
            super()._open()
        elif not self._begun and self.taken < len(self.reporter.steps):
            self._begun = True
            groups.arrange(self.partition.axes)
            self._check_world()
            self.begin(self.taken)

    def held(self) -> Local:
        return self.partition.placed(self.latest.held()) if self.latest else super().held()

    @contextlib.contextmanager
    def evaluating(self, run: Run) -> Iterator[None]:
        """Any program that does not train."""
        yield
        if self.latest and self.reporter.verifying and run.fetched:
            self.step_inputs.observations.add("evaluation program", list(map(np.asarray, run.fetched)))

    @contextlib.contextmanager
    def training(self, run: Run) -> Iterator[None]:
        if self.reporter.task.stirred and not self.latest:
            weights = {name: run.read(name) for name in run.graph.updates}
            for name, weight in nudged(weights, 0, jitter.ULPS * EPSILON["fp32"]).items():
                run.write(name, weight)
        self.latest = run
        for note in NOTES:
            self.reporter.note(note)
        self._open()
        if self.verifying:
            with self.clock.paused():
                self._before(run)
        with self.clock.phase("run"):
            yield
        if self.verifying:
            with self.clock.paused():
                self._step.runs[-1].masks.extend(run.read(kept(name)) for name in run.graph.masks)
                self._run_losses += [] if (loss := run.loss()) is None else [loss]
        elif self.reporter.late:
            self._run_losses += [] if (loss := run.loss()) is None else [loss]
            if run.updated:
                self._losses.values += [sum(self._run_losses) / len(self._run_losses)] if self._run_losses else []
                self.result.tensors, self._run_losses = Local(keyed(Kind.LEARNING_RATE, run.rates())), []
        if (seed := self.reporter.task.perturbation) and not self.taken and run.updated:
            for name in run.graph.updates:
                run.write(name, jitter.nudged(run.read(name), name, seed))
        if run.updated:
            self._close()

    def _before(self, run: Run) -> None:
        step, graph = self._step, run.graph
        if not step.runs:
            held = run.held()
            self._start = self.partition.placed({k._replace(kind=Kind.START): a for k, a in held.items() if not k.slot})
            self.result.tensors |= self.partition.placed(
                {key._replace(old=True): array for key, array in held.items() if key.kind is not Kind.BUFFER}
            )
        fed = {name: np.array(value) for name, value in run.feed.items() if name in graph.fed}
        step.runs.append(ProgramRun(fed, [], generators.save(), self.reporter.position["pp"], graph.unused))
        step.collective = "the Engine" if self.partition.axes else graph.collective
        step.wire = graph.wire
        obstacles = {
            graph.obstacle: graph.obstacle,
            NOT_WIDER: self.reporter.task.setup.arithmetic.widened,
            HALF: "half" in graph.forward,
            RAGGED: any(getattr(value, "lod", list)() for value in run.feed.values()),
            SPLIT: not graph.backward and groups.mesh()["pp"] == 1,
            MICRO_BATCHES: graph.masks and graph.micro_batches > 1,
        }
        step.obstacle = next(filter(obstacles.get, obstacles), "")

    def _complete(self) -> None:
        self._complete_run(self.latest) if self.latest else super()._complete()

    def _complete_run(self, run: Run) -> None:
        result, step, losses = self.result, self._step, self._run_losses
        result.loss = sum(losses) / len(losses) if losses else None
        result.inputs = digest(*(each.fed[name] for each in step.runs for name in sorted(each.fed)))
        result.tensors |= self.partition.placed(keyed(Kind.GRADIENT, run.gradients()))
        result.tensors |= Local(keyed(Kind.LEARNING_RATE, run.rates()))
        step.observed = self.step_inputs.observations.take_step()
        step.evaluated = self.step_inputs.evaluations.take_step()
        result.script, result.beside = step, self._start
        self._step, self._run_losses = ScriptStep(all_written=False), []
