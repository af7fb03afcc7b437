"""The optimizer's step, repeated from the run's own weights and gradients, each weight on the node that holds it."""

from __future__ import annotations

import math
from collections import Counter, defaultdict

import numpy as np

from suite.reference import compare
from suite.reference.model.replay import Replay
from suite.reference.updates import Elsewhere, follow
from suite.schema.messages import Compared
from suite.schema.record import BEFORE_TRAINING, Comparison
from suite.trace.arrays import Named, Tensors, differences, norm, sketches, summarised
from suite.trace.formats import EPSILON
from suite.trace.kinds import LEARNING_RATE, MASTER, Key, Kind
from suite.trace.steps import RankStep, Snapshot
from suite.workloads import optimizer
from suite.workloads.model import ModelWorkload
from suite.workloads.network import EagerModel

ONLY_FOR_UPDATES = Kind.STATE, Kind.CLIPPED_GRADIENT
FOR_UPDATES = Kind.WEIGHT, Kind.GRADIENT, *ONLY_FOR_UPDATES


class Share:
    """One node's. The first node also repeats the passes, for which it needs all weights and gradients."""

    def __init__(self, node: int, ranks_per_node: int) -> None:
        self._node, self._each = node, ranks_per_node
        self._owners: dict[str, int] = {}

    def is_near(self, rank: int) -> bool:
        return rank // self._each == self._node

    def owns(self, name: str) -> bool:
        return self._owners.get(name, 0) == self._node

    def of(self, ranks: list[RankStep]) -> list[RankStep]:
        """Their reports of one step, with only the tensors that this node reads."""
        if ranks[0].step == 0:
            self._settle(ranks)
        # No optimizer has state yet, so any weight that the node holds a part of may become its own.
        early = self._holders(ranks, Kind.WEIGHT) if ranks[0].step == BEFORE_TRAINING else None

        def reads(key: Key) -> bool:
            if not self._node and key.kind not in ONLY_FOR_UPDATES:
                return True
            mine = self.owns(key.name) if early is None else self._node in early[key.name]
            return mine and key.kind in FOR_UPDATES and ranks[0].step is not None

        return [rank.only(reads) for rank in ranks]

    def _settle(self, ranks: list[RankStep]) -> None:
        """For good, since the node then keeps that weight's optimizer state. Replicated weights are dealt out."""
        state, load = self._holders(ranks, Kind.STATE), Counter[int]()
        for name, nodes in sorted(self._holders(ranks, Kind.WEIGHT).items()):
            self._owners[name] = min(sorted(state[name] & nodes or nodes), key=load.__getitem__)
            load[self._owners[name]] += 1

    def _holders(self, ranks: list[RankStep], kind: Kind) -> defaultdict[str, set[int]]:
        nodes = defaultdict(set)
        for number, rank in enumerate(ranks):
            for key in rank.tensors:
                if key.kind is kind:
                    nodes[key.name].add(number // self._each)
        return nodes


class Updates:
    def __init__(self, replay: Replay, share: Share | None = None, elsewhere: Elsewhere | None = None) -> None:
        """With a share, only the weights that this node owns."""
        self._case = case = replay.workload.case
        self._replay, self._share, self._elsewhere = replay, share, elsewhere
        # A norm that is summed in half precision depends on the order. So that clipping is judged by itself, and
        # the step is repeated from the gradients as the run clipped them.
        self._half_clip = case.optimizer.clip if case.master_weights else None
        self._clip = None if case.master_weights else case.optimizer.clip
        self._states = defaultdict[float | None, Tensors](dict)
        """The optimizer's, by the norm at which it clips."""
        if elsewhere and isinstance(replay.model, EagerModel):
            replay.model.expect_sparse()

    def compare(self, before: Snapshot, now: Snapshot) -> Compared:
        """With the summaries of moves and optimizer state, if the step is one that has any."""
        step = now.step
        assert step is not None
        if share := self._share:
            before, now = (each.only(lambda key: share.owns(key.name)) for each in (before, now))
        kinds = Kind.WEIGHT, *[Kind.STATE] * self._case.master_weights
        weights = compare.precise(before.only(lambda key: not key.is_moment).whole(*kinds))
        comparisons, summaries = self._repeated(before, now, weights), {}
        if summarised(step, self._case.verified_steps - 1) and not now.ranks[0].overflow:
            held = now.whole(Kind.WEIGHT, Kind.STATE)
            state = {key: array for key, array in held.items() if key.kind is Kind.STATE and key.slot != MASTER}
            summaries = sketches({}, differences(compare.precise(held), weights), state)
        return Compared(step, comparisons, summaries, now.received)

    def _repeated(self, before: Snapshot, now: Snapshot, weights: Named) -> list[Comparison]:
        """`weights` are the precise ones from before the step."""
        found, gradients = list[Comparison](), now.named(Kind.GRADIENT)
        if self._half_clip is not None and not now.ranks[0].overflow:
            square = sum(norm(gradient) ** 2 for gradient in gradients.values())
            total = math.sqrt(square + (self._elsewhere(square) if self._elsewhere else 0))
            found += compare.clipping(now, self._half_clip / max(self._half_clip, total))
            gradients = gradients | now.named(Kind.CLIPPED_GRADIENT)
        model, nearby = self._replay.model, None
        if isinstance(self._replay.workload, ModelWorkload):
            rate, new = optimizer.learning_rate(model.optimizer), self._followed(now, weights, gradients, self._clip)
            # A norm that is summed in another order is off by rounding. Where weight decay cancels a clipped
            # gradient, Adam magnifies that last bit a million times.
            if self._clip is not None and self._case.precision != "fp64":
                nearby = self._followed(now, weights, gradients, self._clip * (1 + 2 * EPSILON["fp32"]))
            state = self._states[self._clip]
            optimizer.advance(model.optimizer)
        else:  # a test file's optimizer exists only in its own code
            model.load(weights)
            rate = self._replay.update(gradients, now.ranks[0].overflow, now.ranks[0].sparse)
            new = {name: each for name, each in model.read(Kind.WEIGHT).items() if name in weights}
            state = model.state()
        if not self._share or self._share.owns(""):  # the learning rate has no name
            state = {LEARNING_RATE: np.array(rate)} | state
        foreign = self._case.verify.device == "cpu"
        return [*compare.update(now, before, weights, new, state, nearby, foreign), *found]

    def _followed(self, now: Snapshot, weights: Named, gradients: Named, clip: float | None) -> Named:
        """A static program leaves out a weight that nothing uses. One that is used fails `gradients` if absent."""
        model, state, gradients = self._replay.model, self._states[clip], {} if now.ranks[0].overflow else gradients
        assert isinstance(model, EagerModel)
        recipe = model.recipe(gradients, now.ranks[0].sparse, clip)
        new, moved = follow(recipe, weights, state, gradients, self._replay.alive, now.recognised, self._elsewhere)
        state |= moved
        return new
