"""Which node checks the update of which weight. Every node works that out alike, from what the ranks say they hold."""

from __future__ import annotations

from collections import Counter, defaultdict

from suite.record import BEFORE_TRAINING
from suite.trace.kinds import Key, Kind
from suite.trace.steps import RankStep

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
        """Their accounts of one step, with only the tensors that this node reads."""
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
