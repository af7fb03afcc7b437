"""The free-running perturbed run, whose distance from a run says what rounding alone can do to that run."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator
from dataclasses import replace

from suite.capture import borrowing
from suite.reference.base import Connections
from suite.reference.model.replay import Replay
from suite.reference.rounding import NUDGE
from suite.schema.messages import PerturbedStep
from suite.trace.arrays import differences, keyed, nudged, sketches, summarised
from suite.trace.formats import EPSILON, HALF
from suite.trace.kinds import Kind
from suite.trace.steps import Snapshot
from suite.workloads.base import BoundWorkload
from suite.workloads.precision import GOOD_STEPS, INITIAL_LOSS_SCALE

HALF_NUDGE = 1 / 64
"""In half precision such a sum is made in float32, and only rounds a few results the other way."""
SLOW, PER_WEIGHT = 2.0, 1.5e-7
"""Seconds of a step from which half of its passes outweigh starting a helper, and sending it weights."""


class PerturbedRun:
    def __init__(self, replay: Replay, sign: int) -> None:
        case, model = replay.workload.case, replay.model
        size = EPSILON[case.precision] * (HALF_NUDGE if case.precision in HALF else NUDGE)
        model.load(nudged(model.read(Kind.WEIGHT), case.seed, sign * size))
        self._scales = case.precision == "fp16"
        self._scale, self._good_steps = INITIAL_LOSS_SCALE if self._scales else 1.0, 0
        self.replay, self._buffers = replay, [model.read(Kind.BUFFER)] * case.mesh.shards

    def take(self, step: int, run: Snapshot | None = None) -> PerturbedStep:
        """Of the run it uses only the random draws."""
        case, model = self.replay.workload.case, self.replay.model
        expected = self.replay.expect(step, self._buffers, self._scale, run)
        self._buffers, overflow = expected.buffers, self._scales and expected.overflowed
        if self._scales:
            self._rescale(overflow)
        wanted = step < case.verified_steps and summarised(step, case.verified_steps - 1) and not overflow
        before = model.read(Kind.WEIGHT) if wanted else {}
        self.replay.update(expected.gradients, overflow)
        summaries = {}
        if wanted:
            with borrowing.allowed():
                moves, state = differences(model.read(Kind.WEIGHT), before), model.state()
            summaries = sketches(expected.gradients, moves, state | keyed(Kind.BUFFER, self._buffers[0]))
        return PerturbedStep(step, expected.losses, expected.mean_loss, summaries, overflow)

    def _rescale(self, overflow: bool) -> None:
        """As the ranks' scaler does."""
        self._good_steps = 0 if overflow else (self._good_steps + 1) % GOOD_STEPS
        self._scale *= 0.5 if overflow else 1 if self._good_steps else 2


def started(workload: BoundWorkload, connections: Connections, signs: Iterable[int]) -> Iterator[PerturbedRun]:
    """One with nudged weights and, where that is cheap, one with their mirror image.

    A ReLU or a pooling window that sits within rounding of its kink tips one way or the other. One of a mirrored
    pair tips it, so the envelope widens wherever a later run might.
    """
    for sign in signs:
        replay = Replay(workload, connections.setup.reference, connections.alive)
        replay.branches = connections.branches
        if sign > 0 or replay.is_small():
            yield PerturbedRun(replay, sign)


def run(workload: BoundWorkload, connections: Connections, signs: Iterable[int]) -> Iterator[PerturbedStep]:
    """The ranks are gone, so their cores are free. A helper gives the same bits, and is called if it would pay."""
    case = workload.case
    for perturbed_run in started(workload, connections, signs):
        for step in range(case.detailed_steps):
            began, replay = time.process_time(), perturbed_run.replay
            yield replace(perturbed_run.take(step), costly=not replay.is_small())
            replay.slow |= case.device == "cpu" and time.process_time() - began > max(SLOW, PER_WEIGHT * replay.weights)
