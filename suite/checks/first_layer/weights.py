"""What two recordings say of weights: whether they differed from the start, and whose gradients do."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterable

from suite.checks.first_layer.gaps import Pair


def owner(pair: Pair, weight: str) -> str:
    """The innermost layer round a weight that is called."""
    called, name = {call.layer for call in (*pair.ours.calls, *pair.theirs.calls)}, weight
    while name and name not in called:
        name = name.rpartition(".")[0]
    return name


def at_start(pair: Pair, layer: str) -> float:
    """The relative distance of a layer's own weights, taken together: a bias near zero would say little alone."""
    ours, theirs = pair.ours.weights, pair.theirs.weights
    own = [name for name in ours.keys() & theirs.keys() if name.startswith(layer) and owner(pair, name) == layer]
    measured = [(pair.apart(ours[name], theirs[name]) or 0.0, max(ours[name].size, theirs[name].size)) for name in own]
    distance = math.hypot(*(error * size for error, size in measured if size))
    return distance / math.hypot(*(size for _, size in measured)) if distance else 0.0


def gradient(pairs: list[Pair], pair: Pair, weight: str) -> float | None:
    """A rank's own gradient may be all of its counterpart's, or a term of it: stages and shards add theirs up."""
    theirs = pair.theirs.gradients.get(weight)
    if theirs is None or weight not in pair.ours.gradients:
        return None
    peers = [each for each in pairs if each.theirs is pair.theirs and weight in each.ours.gradients]
    same_slice = [each for each in peers if each.ours.position["mp"] == pair.ours.position["mp"]]

    def summed(terms: Iterable[Pair]) -> float | None:
        shape, parts = pair.ours.gradients[weight].shape, [t.ours.gradients[weight] * t.factor for t in terms]
        return pair.apart(functools.reduce(operator.add, (each for each in parts if each.shape == shape)), theirs)

    return min((error for error in map(summed, ([pair], same_slice, peers)) if error is not None), default=None)
