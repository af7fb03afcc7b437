"""The free-running twin, whose distance from a run says what rounding alone can do to that run."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from suite.messages import TwinStep
from suite.problems.problem import Problem
from suite.record import Method
from suite.reference.replay import Replay
from suite.trace.arrays import keyed, nudged, sketches, summarised
from suite.trace.formats import EPSILON, stored
from suite.trace.kinds import Kind

NUDGE = 8
"""In units of the last place: a few times what a reordered sum does."""


def run(problem: Problem, method: Method, alive: Callable[[], None]) -> Iterator[TwinStep]:
    """Train from nudged weights. Where that is cheap, do it again from their mirror image.

    A ReLU or a pooling window that sits within rounding of its kink tips one way or the other. One of a mirrored
    pair tips it, so the envelope widens wherever a later run might.
    """
    size = NUDGE * EPSILON[stored(problem.case.precision)]
    first = Replay(problem, method, alive)
    mirrored = first.is_small()
    yield from _train(first, size)
    if mirrored:
        yield from _train(Replay(problem, method, alive), -size)


def _train(replay: Replay, size: float) -> Iterator[TwinStep]:
    case, model = replay.problem.case, replay.model
    model.load(nudged(model.read(Kind.WEIGHT), case.seed, size))
    buffers = [model.read(Kind.BUFFER)] * case.mesh.shards
    for step in range(case.steps):
        expected = replay.expect(step, buffers)
        buffers = expected.buffers
        wanted = step < case.verified_steps and summarised(step, case.verified_steps - 1)
        before = model.read(Kind.WEIGHT) if wanted else {}
        replay.update(expected.gradients)
        moves = {name: array - before[name] for name, array in model.read(Kind.WEIGHT).items()} if wanted else {}
        summaries = (
            sketches(expected.gradients, moves, model.state() | keyed(Kind.BUFFER, buffers[0])) if wanted else {}
        )
        yield TwinStep(step, expected.losses, expected.mean_loss, summaries)
