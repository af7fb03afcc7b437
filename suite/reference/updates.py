"""The optimizer's step, repeated from the run's own weights and gradients."""

from __future__ import annotations

import copy
import functools
from dataclasses import replace

from suite.record import Comparison
from suite.reference import compare
from suite.reference.replay import Replay
from suite.trace.arrays import Array, Named
from suite.trace.formats import EPSILON
from suite.trace.kinds import Key, Kind
from suite.trace.steps import Snapshot


class Updates:
    def __init__(self, replay: Replay) -> None:
        self._replay = replay

    def compare(self, before: Snapshot, now: Snapshot, weights: Named, gradients: Named) -> list[Comparison]:
        def updated(replay: Replay) -> tuple[float, Named]:
            replay.model.load(weights)
            rate = replay.update(gradients, now.ranks[0].overflow, now.ranks[0].sparse)
            # A static program leaves out a weight that nothing uses. One that is used fails `gradients` if absent.
            return rate, {name: new for name, new in replay.model.read(Kind.WEIGHT).items() if name in weights}

        def start(rank: int, key: Key) -> Array:
            return before.arrays[before.ranks[rank].tensors[key].digest]

        rate, new = updated(self._replay)
        nearby = updated(self._other_clip)[1] if self._other_clip else None
        moves = compare.update(now, start, weights, new, nearby)
        return [*moves, *compare.state(now, self._replay.model.state(), rate)]

    @functools.cached_property
    def _other_clip(self) -> Replay | None:
        """An optimizer whose clipping factor is off by rounding, as it is when the norm is summed in another order.

        Where weight decay cancels a clipped gradient, Adam magnifies that last bit a million times.
        """
        case = self._replay.problem.case
        if case.optimizer.clip is None or case.precision == "fp64":
            return None
        problem, clip = copy.copy(self._replay.problem), case.optimizer.clip * (1 + 2 * EPSILON["fp32"])
        problem.case = replace(case, optimizer=replace(case.optimizer, clip=clip))
        return Replay(problem, self._replay.method, self._replay.alive)
