"""What happens around each step on a rank: timing, capture and reports."""

from __future__ import annotations

import itertools
import pickle
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from suite.channel import Channel
from suite.devices import local
from suite.messages import STREAMING, Checkpoint, Digests, Progress, Task, Turn
from suite.record import BEFORE_TRAINING, Step
from suite.training.clock import Clock
from suite.training.problem import Batch
from suite.training.strategy import Outcome, Strategy
from suite.training.stream import Frame, Outbox, Piece
from suite.training.tensors import NOT_STATE, Array, Cut, Key, Tensors, digest, is_counter, keyed


class Loop:
    def __init__(self, task: Task, rank: int, control: Channel, strategy: Strategy, scratch: Path) -> None:
        self.task, self.case, self.rank, self.control = task, task.case, rank, control
        self.scratch = scratch
        self.verifying = task.verifying
        self.profiling = task.mode != "timed"
        self.clock = Clock(self.case, self._progress if self.verifying else None)
        self.steps = self._steps()
        self._strategy = strategy
        self._outbox = Outbox(task.reference, rank) if task.reference else None
        self._step, self._stages = BEFORE_TRAINING, itertools.count()

    @property
    def step(self) -> int:
        """The one that was last begun."""
        return self._step

    def _steps(self) -> range:
        if self.task.mode == "timed":
            return range(self.case.timing.warmup + self.case.timing.steps)
        return range(self.case.resume_step if self.task.mode == "resumed" else 0, self.case.steps)

    def run(self) -> None:
        self._progress()
        self._strategy.start(self)
        if self.task.checkpoint is not None:
            self._strategy.restore(self.task.checkpoint)
        self._strategy.train(self)
        if self._step + 1 < self.steps.stop and self.verifying:
            raise SystemExit(0)  # or the other ranks would wait for this one until the timeout
        if self.task.mode == "verified" and self.task.promise.evaluates:
            results = {name: np.asarray(value) for name, value in self._strategy.evaluate(self).items()}
            tensors = self._strategy.tensors() | keyed("output", results)
            self._stream(Frame(None, self._strategy.place, self._pieces(tensors)), tensors)
        if self._outbox:
            self._outbox.close()

    def begin(self, step: int) -> None:
        if self.task.mode == "verified" and step == 0:
            self._capture(self._strategy.tensors(), Outcome(None), 0)
        if self.task.mode == "verified" and self.case.verify.resume and step == self.case.resume_step:
            self.control.send(Checkpoint(self._strategy.checkpoint()))
        self._step, self._stages = step, itertools.count()
        if not self.verifying:
            self.control.send(Turn())
            self.control.receive()
        self.clock.start()

    def end(self, outcome: Outcome, batches: Sequence[Batch], inputs: str | None = None) -> None:
        """Close a step. `inputs` is a digest of the data where that does not come in the suite's batches."""
        seconds, queued = self.clock.stop()
        peak, held = local.memory(self.case)
        tensors = self._strategy.tensors() | outcome.tensors if self.verifying else {}
        terms = sum(batch.terms for batch in batches) or 1
        step = Step(
            step=self._step,
            seconds=seconds,
            phases=dict(self.clock.phases),
            loss=outcome.loss,
            terms=terms,
            samples=tuple(sample for batch in batches for sample in batch.ids) if inputs is None else None,
            inputs=inputs or (_fed(batches) if self.verifying else ""),
            peak=peak,
            held=held,
            queued=queued,
            own=self.clock.own(seconds),
            overflow=outcome.overflow,
            non_finite=tuple((key.kind, key.name) for key, array in tensors.items() if not np.isfinite(array).all()),
            metrics=outcome.metrics,
        )
        self.control.send(step)
        if self.verifying:
            self._capture(tensors, outcome, terms)

    def _progress(self) -> None:
        self.control.send(Progress(self._step, next(self._stages)))

    def _capture(self, tensors: Tensors, outcome: Outcome, terms: int) -> None:
        pieces, place = self._pieces(tensors), self._strategy.place
        claims = {(key.kind, key.name): (self._replica(key, cut), value) for key, (value, cut) in pieces.items()}
        self.control.send(Digests(self._step, place, claims))
        if self._step < self.case.verified_steps:
            scaling = outcome.overflow, outcome.loss_scale
            self._stream(Frame(self._step, place, pieces, outcome.loss, terms, *scaling, outcome.description), tensors)

    def _stream(self, frame: Frame, tensors: Tensors) -> None:
        if self._outbox is None:
            return
        self.control.send(Progress(self._step, STREAMING))
        self._outbox.send(frame, tensors)
        self.control.send(Progress(self._step + 1, -1))

    def _pieces(self, tensors: Tensors) -> dict[Key, Piece]:
        return {key: Piece(digest(array), self._cut(key, array)) for key, array in tensors.items()}

    def _cut(self, key: Key, array: Array) -> Cut | None:
        axis = self._strategy.axes.get(key.name)
        if axis is None or is_counter(key, array.size):
            return None
        return Cut(axis, self._strategy.place.mp, self.case.mesh.mp)

    def _replica(self, key: Key, cut: Cut | None) -> int | None:
        """Ranks that give the same number for a tensor must hold the same bits."""
        shared_buffer = key.kind == "buffer" and self.task.promise.shared_buffers
        if key.kind == "weight" or key.kind not in NOT_STATE or shared_buffer:
            return cut.number if cut else 0
        return None


def _fed(batches: Sequence[Batch]) -> str:
    parts = [part for batch in batches for part in (batch.inputs, batch.labels)]
    return digest(*(p if isinstance(p, np.ndarray) else np.frombuffer(pickle.dumps(p), np.uint8) for p in parts))
