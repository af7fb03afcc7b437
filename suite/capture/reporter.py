"""A rank's end of the trace. It times each step, tells the controller of it, and streams it to the reference."""

from __future__ import annotations

import contextlib
import functools
import itertools
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from time import time  # a script's `time.time` is slower, as it may be pinned
from typing import Any, NoReturn

import numpy as np

from suite import callers, patches
from suite.capture import borrowing
from suite.capture.clock import Clock
from suite.capture.deposits import Deposits, Examiner, content
from suite.capture.late import Ticker
from suite.devices import local
from suite.devices.virtual import streams
from suite.schema.messages import STREAMING, Afterwards, Checkpoint, Digests, Patched, Progress, Task, Turn
from suite.schema.record import BEFORE_TRAINING, Note, Step
from suite.trace import spill
from suite.trace.arrays import Array, Named, Tensors, keyed
from suite.trace.channel import Channel
from suite.trace.digests import is_folded, quick
from suite.trace.kinds import Key, Kind
from suite.trace.mesh import Position
from suite.trace.placements import Partial
from suite.trace.steps import Draw, Examined, Held, Local, RankStep, Sparse
from suite.trace.stream import Outbox

UPDATED = Kind.WEIGHT, Kind.STATE


@dataclass
class StepResult:
    """What a step produced."""

    loss: float | None = None
    terms: int = 1
    """How many terms the loss is the mean of."""
    samples: tuple[int, ...] | None = None
    inputs: str = ""
    """A digest of what the model was fed."""
    tensors: Local = field(default_factory=Local)
    """When verifying: the gradients that the optimizer received, and its learning rate."""
    sparse: Sparse = field(default_factory=dict)
    overflow: bool = False
    loss_scale: float = 1.0
    metrics: dict[str, float] = field(default_factory=dict)
    script: Any = None
    data_set: str = ""
    beside: Local = field(default_factory=Local)
    """Tensors that only the reference reads. No digest of the step covers them."""
    draws: tuple[Draw, ...] = ()
    foreseeable: bool = False
    """The reference will work out the new weights and optimizer state first of all, and the rank can wait for that."""


class Reporter:
    def __init__(self, task: Task, rank: int, control: Channel, scratch: Path, leave: Callable[..., NoReturn]) -> None:
        self.task, self.case, self.rank, self.control = task, task.case, rank, control
        self.scratch, self._leave = scratch, leave
        self.verifying = task.verifying
        self.profiling = task.mode != "timed"
        self.clock = Clock(self.case, self.progress if self.verifying else None, self.profiling)
        self.steps = self._steps()
        self.step = BEFORE_TRAINING
        """The one that was last begun."""
        self.position = Position()
        self.shared_buffers: set[str] = set()
        """Those that every rank must agree on, beyond what the case's setup says."""
        self.streams_start = True
        """Whether the reference needs what the rank held before step 0."""
        self.examine = Examiner()
        self._held: Callable[[], Local] = Local
        self._outbox = Outbox(task.reference, rank) if task.reference else None
        self._stages, self._started, self._notes = itertools.count(), 0.0, set[Note]()
        self.ticker = Ticker(self.case, control, lambda: self._held(), self._digests) if task.is_long else None
        self.late = False
        """Whether a long run has taken its detailed steps, and only `ticker` reports."""

    def _steps(self) -> range:
        if self.task.mode == "timed":
            return range(self.case.timing.warmup + self.case.timing.steps)
        return range(self.case.resume_step if self.task.mode == "resumed" else 0, self.case.steps)

    def follow(self, position: Position, held: Callable[[], Local]) -> None:
        """`held` reads the weights, buffers and optimizer state of this rank, named as the whole model names them."""
        # The rank waits until they have been hashed and sent.
        self.position, self._held = position, borrowing.allowed()(held)

    @contextlib.contextmanager
    def depositing(self, kept: Callable[[Key], bool] = lambda key: False) -> Iterator[Deposits]:
        """For reading tensors in the middle of a step. Those that are `kept` stay readable here, however large."""
        outbox = self._outbox if max(self.step, 0) < self.case.verified_steps else None
        streaming = functools.cache(lambda: self.control.send(Progress(self.step, STREAMING)))

        def hand_over(key: Key, array: Array) -> Examined | None:
            if kept(key) or (outbox and not outbox.takes_deposits):
                return None
            found = self.examine(array)
            if outbox:
                streaming()
                outbox.deposit(found.digest, array)
            return found

        with borrowing.singly():
            yield Deposits(hand_over)
        if streaming.cache_info().currsize:
            self.progress()

    def progress(self) -> None:
        if not self.late or time() - self._started > min(1.0, self.case.timeout / 20):  # else its ticks do
            self._started = time() if self.late else self._started
            self.control.send(Progress(self.step, next(self._stages)))

    def note(self, note: Note) -> None:
        if self.verifying and note not in self._notes:
            self._notes.add(note)
            self.control.send(replace(note, step=max(self.step, 0)))

    def offer_checkpoint(self, step: int, checkpoint: Callable[[], bytes]) -> None:
        """Before each step. `verify.resume` restarts from the one that it takes."""
        if self.task.mode == "verified" and self.case.verify.resume and step == self.case.resume_step:
            with streams.watching():
                self.control.send(Checkpoint(checkpoint()))

    def begin(self, step: int) -> None:
        if self.task.mode == "verified" and step == 0:
            self.control.send(Patched(patches.made()))
            self._send(BEFORE_TRAINING, self._held(), StepResult())
        self.step, self._stages = step, itertools.count()
        if not self.verifying:
            self.control.send(Turn())
            self.control.receive()
        self._started = time()
        self.clock.start()

    def end(self, result: StepResult) -> None:
        seconds, queued = self.clock.stop()
        if self.ticker:
            self.ticker.tick(self.step, seconds, result)
        if self.late:
            return
        peak, allocated = local.memory(self.case)
        tensors = self._held() | result.tensors if self.verifying else Local()
        examined = self._examined(tensors)
        step = Step(
            step=self.step,
            seconds=seconds,
            phases=dict(self.clock.phases),
            loss=result.loss,
            terms=result.terms,
            samples=result.samples,
            inputs=result.inputs,
            peak=peak,
            held=allocated,
            queued=queued,
            own=self.clock.own(seconds),
            overflow=result.overflow,
            non_finite=tuple((key.label, key.name) for key, found in examined.items() if not found.finite),
            metrics=result.metrics,
            started=self._started,
            data_set=result.data_set,
        )
        self.control.send(step)
        if self.verifying:
            self._send(self.step, tensors, result, examined)
            self.examine.next_step()
        if self.ticker and self.step + 1 == self.case.detailed_steps < self.case.steps:
            self.late, self.profiling = True, False
            self.clock.lighten()

    def evaluated(self, results: Named) -> None:
        """On the test batch, after training. A name's last word says what it is: `prediction`, `loss` or `accuracy`."""
        outputs = Local(keyed(Kind.OUTPUT, {name: np.asarray(value) for name, value in results.items()}))
        held = self._held()
        for key in [key for key in held.arrays if key.kind is Kind.STATE]:  # no evaluation reads them
            del held.arrays[key]
        self._send(None, held | outputs, StepResult())

    def concluded(self, result: StepResult) -> None:
        """What a script did after its last step."""
        if self.ticker:
            self.ticker.check()
            self.control.send(Afterwards(result.script.observed))
        self._send(None, Local(), result)

    def close(self) -> None:
        if self._outbox:
            self._outbox.close()

    def leave(self, error: str = "") -> NoReturn:
        """End this rank from wherever it is."""
        self.close()
        self._leave(error)

    def raced(self, how: str, tensor: str | None) -> NoReturn:
        """At once, since a script might swallow an error."""
        theirs = (each for each in callers.outwards() if callers.owner_of(each) <= callers.PADDLE)
        traceback.print_list(traceback.StackSummary.extract((each, each.f_lineno) for each in theirs)[::-1])
        self._leave(f"met a race{how}", tensor=tensor)

    def _examined(self, tensors: Local) -> dict[Key, Examined]:
        return {key: self.examine(array) for key, array in tensors.arrays.items()}

    def _send(
        self, step: int | None, tensors: Local, result: StepResult, examined: dict[Key, Examined] | None = None
    ) -> None:
        held = _standing_for(tensors, examined or self._examined(tensors))
        if step is not None:
            self.control.send(replace(self._digests(step, tensors, held), drew=bool(result.draws)))
        if step == BEFORE_TRAINING and not self.streams_start:
            return
        verified = step is None or step < self.case.verified_steps
        if self._outbox and (verified or self.task.setup.reference.perturbed_in_step):
            beside = _standing_for(result.beside, self._examined(result.beside)) if verified else {}
            held, arrays = _travelling(held | beside if verified else {}, tensors | result.beside)
            large = (key for key in arrays if key.kind in UPDATED and not key.old and spill.is_large(arrays[key]))
            foreseeable = frozenset(held[key].digest for key in large if result.foreseeable)
            scalars = result.loss, result.terms, result.overflow, result.loss_scale
            self.control.send(Progress(self.step, STREAMING))
            self._outbox.send(
                RankStep(step, self.position, held, *scalars, result.sparse, result.script, result.draws, foreseeable),
                arrays,
            )
            self.control.send(Progress(self.step + 1, -1))

    def _digests(self, step: int, tensors: Local, held: dict[Key, Held] | None = None) -> Digests:
        held = held or {
            key: Held(quick(array), tensors.placements.get(key, ())) for key, array in tensors.arrays.items()
        }
        claims = {(key.label, key.name): (self._replica(key, each), each.digest) for key, each in held.items()}
        folded = any(isinstance(each, Examined) or is_folded(each) for each in tensors.arrays.values())
        return Digests(step, self.position, claims, folded)

    def _replica(self, key: Key, held: Held) -> str | None:
        """Ranks that give the same answer for a tensor must hold the same bits."""
        shared = key.kind is Kind.BUFFER and (self.task.setup.traits.shared_buffers or key.name in self.shared_buffers)
        if not (shared or key.kind in (Kind.WEIGHT, Kind.STATE, Kind.LEARNING_RATE)) or key.old:
            return None
        return None if any(isinstance(each, Partial) for each in held.placements) else repr(held.placements)


def _standing_for(tensors: Local, examined: dict[Key, Examined]) -> dict[Key, Held]:
    return {key: Held(found.digest, tensors.placements.get(key, ())) for key, found in examined.items()}


def _travelling(held: dict[Key, Held], tensors: Local) -> tuple[dict[Key, Held], Tensors]:
    """What the reference is told, and what it may ask for. A sketch goes under a digest that no whole tensor has."""
    examined = {key: each for key in held if isinstance(each := tensors.arrays[key], Examined)}
    arrays = {key: tensors.arrays[key] for key in held if key not in examined}
    whole = {held[key].digest for key in held if key not in examined or examined[key].sketch is None}
    sketches = {key: content(each) for key, each in examined.items() if each.digest not in whole}
    renamed = {key: held[key]._replace(digest=f"sketch of {held[key].digest}") for key in sketches}
    return held | renamed, arrays | sketches
