"""How far a rank's recording lies from its counterpart's wherever a tensor enters or leaves a layer, and where
that begins to be more than the rounding, and the slices, of a healthy run.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Literal

from suite.checks.common import grouped
from suite.checks.limits import BLIND, JUMP, ROUNDING_MARGIN
from suite.trace.activations import Call, Crossing, Recording
from suite.trace.marginals import Marginals, apart

What = Literal["input", "output", "buffer", "output's gradient", "input's gradient"]


@dataclass(frozen=True)
class Pair:
    """A rank's recording, and the one that it should agree with."""

    rank: int
    ours: Recording
    theirs: Recording
    whole: bool = False
    """Theirs is that of one process alone, of whose tensors a rank may hold slices."""
    shards: int = 1
    """How many shards theirs took at once. Each rank's gradients are that many times its share of them."""

    @property
    def factor(self) -> float:
        """Takes our gradients to the scale of theirs."""
        return self.theirs.loss_scale / self.ours.loss_scale / self.shards

    @property
    def complete(self) -> bool:
        return self.ours.complete and self.theirs.complete

    def apart(self, ours: Marginals, theirs: Marginals) -> float | None:
        return apart(ours, theirs) if self.whole or ours.shape == theirs.shape else math.inf


@dataclass(frozen=True)
class Gap:
    pair: Pair
    number: int
    """Of our call."""
    theirs: Call
    what: What
    error: float
    """The largest relative distance of any of the tensors."""
    when: tuple[float, ...]

    @property
    def call(self) -> Call:
        return self.pair.ours.calls[self.number]

    @property
    def backward(self) -> bool:
        return self.what in ("output's gradient", "input's gradient")


def differs(error: float) -> str:
    return f"differs by {error:.1e} of its norm" if error < math.inf else "differs wholly"


def between(pair: Pair, buffers: frozenset[str] = frozenset()) -> Iterator[Gap]:
    """Of buffers, only those named. What cannot be compared gives no gap."""
    astray: set[int] = set()
    for number, ours, theirs in sorted(_matched(pair), key=lambda match: match[0]):
        if ours.parent in astray or _evaluates_other_data(pair, ours, theirs):
            astray.add(number)
            continue
        named = ours.buffers.keys() & theirs.buffers.keys() & buffers
        errors: dict[What, list[float | None]] = {
            "input": _values(pair, ours.inputs, theirs.inputs),
            "output": _values(pair, ours.outputs, theirs.outputs),
            "buffer": [pair.apart(ours.buffers[name], theirs.buffers[name]) for name in named],
            "output's gradient": _gradients(pair, ours.outputs, theirs.outputs),
            "input's gradient": _gradients(pair, ours.inputs, theirs.inputs),
        }
        for what, found in errors.items():
            if known := [error for error in found if error is not None]:
                yield Gap(pair, number, theirs, what, max(known), _when(theirs, what))


def _evaluates_other_data(pair: Pair, ours: Call, theirs: Call) -> bool:
    """A script's copy is given the batches that the run trains on, and reads those that it evaluates by itself."""
    if ours.trains or ours.parent is not None or not pair.whole:
        return False
    return any(error is None or error > BLIND for error in _values(pair, ours.inputs, theirs.inputs))


def non_finite(pair: Pair) -> Iterator[Gap]:
    """For a recording by itself: an infinite gap wherever a tensor is not finite."""
    for number, call in enumerate(pair.ours.calls):
        # A mask holds minus infinity on purpose. It is no layer's first input, and takes no gradient.
        inputs = [value for at, value in enumerate(call.inputs.values) if not at or at in call.inputs.gradients]
        tensors: dict[What, list[Marginals]] = {
            "input": inputs,
            "output": call.outputs.values,
            "buffer": list(call.buffers.values()),
            "output's gradient": list(call.outputs.gradients.values()),
            "input's gradient": list(call.inputs.gradients.values()),
        }
        for what, found in tensors.items():
            if found:
                error = math.inf if any(each.non_finite for each in found) else 0.0
                yield Gap(pair, number, call, what, error, _when(call, what))


def _when(call: Call, what: What) -> tuple[float, ...]:
    """A backward pass meets the crossings of the forward pass in the opposite order."""
    time = (call.inputs if what.startswith("input") else call.outputs).time
    return (call.backward or math.inf, -time) if what.endswith("gradient") else (time, 0)


def _matched(pair: Pair) -> Iterator[tuple[int, Call, Call]]:
    """A layer's calls, in order. Where a rank cuts into micro-batches what one process takes whole, several to one."""
    calls = pair.ours.calls
    ours = grouped(range(len(calls)), lambda number: (calls[number].layer, calls[number].trains))
    theirs = grouped(pair.theirs.calls, lambda call: (call.layer, call.trains))
    for own, other in ((ours[key], theirs[key]) for key in ours if key in theirs):
        cut = pair.whole and len(own) % len(other) == 0 and _shapes(calls[own[0]]) != _shapes(other[0])
        passes = len(own) // len(other) if cut else 1
        for at, number in enumerate(own[: passes * len(other)]):
            yield number, calls[number], other[at // passes]


def _shapes(call: Call) -> list[tuple[int, ...]]:
    return [each.shape for each in call.inputs.values]


def _values(pair: Pair, ours: Crossing, theirs: Crossing) -> list[float | None]:
    if len(ours.values) != len(theirs.values):
        return []
    return [pair.apart(one, other) for one, other in zip(ours.values, theirs.values, strict=True)]


def _gradients(pair: Pair, ours: Crossing, theirs: Crossing) -> list[float | None]:
    both = ours.gradients.keys() & theirs.gradients.keys() if len(ours.values) == len(theirs.values) else ()
    return [pair.apart(ours.gradients[at] * pair.factor, theirs.gradients[at]) for at in both]


def with_reference(ranks: dict[int, Recording], by_shard: dict[int, Recording]) -> list[Pair]:
    """A reference that has one recording took the global batch."""
    shards = len({each.position.shard for each in ranks.values()}) if len(by_shard) == 1 else 1
    paired = ((rank, each, by_shard[each.position.shard if len(by_shard) > 1 else 0]) for rank, each in ranks.items())
    return [Pair(rank, _renamed(ours, theirs.aliases), theirs, True, shards) for rank, ours, theirs in paired]


def _renamed(recording: Recording, aliases: dict[str, str]) -> Recording:
    """A script's pipeline numbers its layers. Each takes the name of the layer that has its weights when alone."""
    if all(name == alias for name, alias in aliases.items()):
        return recording
    known = {"": ""}
    for name, alias in aliases.items():
        while (name := name.rpartition(".")[0]) and (alias := alias.rpartition(".")[0]):
            known.setdefault(name, alias)

    def renamed(name: str) -> str:
        if name in aliases or name in known:
            return aliases.get(name, known.get(name, name))
        outer, _, last = name.rpartition(".")
        return f"{renamed(outer)}.{last}" if outer else f"{name} of the ranks"

    calls = [
        replace(call, layer=renamed(call.layer), buffers={renamed(name): each for name, each in call.buffers.items()})
        for call in recording.calls
    ]
    return replace(
        recording,
        calls=calls,
        sublayers={renamed(name): each for name, each in recording.sublayers.items()},
        weights={renamed(name): each for name, each in recording.weights.items()},
        gradients={renamed(name): each for name, each in recording.gradients.items()},
    )


def onset(gaps: list[Gap], limit: float, backward_limit: float) -> Gap | None:
    """The steepest rise on the way to the first gap that is past its limit.

    A small fault may pass the limit only some layers later. Rounding that gathers layer by layer has no such rise.
    """
    worst, steepest, found = limit / ROUNDING_MARGIN, 0.0, None
    for gap in sorted(gaps, key=lambda gap: (gap.when, gap.pair.rank)):
        if gap.error / worst > steepest:
            steepest, found = gap.error / worst, gap
        if gap.error > (backward_limit if gap.backward else limit) and steepest >= JUMP:
            return found
        worst = max(worst, gap.error)
    return None


def without_partial_sums(gaps: list[Gap], limit: float) -> list[Gap]:
    """A rank may hold one term of a sum, or its own arrangement of a tensor, until a layer round it puts that right."""
    errors: dict[tuple[int, int, str], float] = {(gap.pair.rank, gap.number, gap.what): gap.error for gap in gaps}

    def put_right(gap: Gap) -> bool:
        end, number = "input's gradient" if gap.backward else "output", gap.call.parent
        while number is not None and errors.get((gap.pair.rank, number, end), BLIND) > limit:
            number = gap.pair.ours.calls[number].parent
        return number is not None

    return [gap for gap in gaps if gap.error < BLIND or not put_right(gap)]


def layer_of(pair: Pair, weight: str) -> str:
    """The innermost layer round a weight that is called."""
    called, name = {call.layer for call in (*pair.ours.calls, *pair.theirs.calls)}, weight
    while name and name not in called:
        name = name.rpartition(".")[0]
    return name


def of_weights(pair: Pair, layer: str) -> float:
    """The relative distance of a layer's own weights, taken together: a bias near zero would say little alone."""
    ours, theirs = pair.ours.weights, pair.theirs.weights
    own = [name for name in ours.keys() & theirs.keys() if name.startswith(layer) and layer_of(pair, name) == layer]
    measured = [(pair.apart(ours[name], theirs[name]) or 0.0, max(ours[name].size, theirs[name].size)) for name in own]
    distance = math.hypot(*(error * size for error, size in measured if size))
    return distance / math.hypot(*(size for _, size in measured)) if distance else 0.0


def of_gradient(pairs: list[Pair], pair: Pair, weight: str) -> float | None:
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
