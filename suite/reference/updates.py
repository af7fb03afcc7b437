"""The optimizer's step, repeated from the run's own weights and gradients."""

from __future__ import annotations

import functools

from suite.record import Comparison
from suite.reference import compare
from suite.reference.replay import Replay
from suite.trace.arrays import Array, Named
from suite.trace.formats import EPSILON
from suite.trace.kinds import Key, Kind
from suite.trace.steps import Snapshot


class Updates:
    def __init__(self, replay: Replay) -> None:
        case = replay.problem.case
        # A norm that is summed in half precision depends on the order. So that clipping is judged by itself, and
        # the step is repeated from the gradients as the run clipped them.
        self._half_clip = case.optimizer.clip if case.master_weights else None
        self._replay = replay if self._half_clip is None else replay.clipping_at(None)

    def compare(self, before: Snapshot, now: Snapshot, weights: Named, gradients: Named) -> list[Comparison]:
        """`weights` are the precise ones from before the step."""
        found: list[Comparison] = []
        if self._half_clip is not None and not now.ranks[0].overflow:
            found += compare.clipping(now, self._half_clip)
            gradients = gradients | now.named(Kind.CLIPPED_GRADIENT)
        if self._replay.problem.case.master_weights:
            found += compare.rounded_masters(now)

        def updated(replay: Replay) -> tuple[float, Named]:
            replay.model.load(weights)
            rate = replay.update(gradients, now.ranks[0].overflow, now.ranks[0].sparse)
            # A static program leaves out a weight that nothing uses. One that is used fails `gradients` if absent.
            return rate, {name: new for name, new in replay.model.read(Kind.WEIGHT).items() if name in weights}

        def start(rank: int, key: Key) -> Array:
            return before.arrays[before.ranks[rank].tensors[key].digest]

        rate, new = updated(self._replay)
        state, nearby = self._replay.model.state(), None
        self._replay.alive()
        if self._other_clip:
            self._replay.park()
            nearby = updated(self._other_clip)[1]
            self._other_clip.park()
        moves = compare.update(now, start, weights, new, nearby)
        return [*moves, *compare.state(now, state, rate), *found]

    @functools.cached_property
    def _other_clip(self) -> Replay | None:
        """An optimizer whose clipping factor is off by rounding, as it is when the norm is summed in another order.

        Where weight decay cancels a clipped gradient, Adam magnifies that last bit a million times.
        """
        case = self._replay.problem.case
        if case.optimizer.clip is None or case.precision == "fp64":
            return None
        return self._replay.clipping_at(case.optimizer.clip * (1 + 2 * EPSILON["fp32"]))
