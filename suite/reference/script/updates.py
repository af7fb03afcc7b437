"""A script's update, taken again: from its optimizer's recipe where that could be written down, else by its copy."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterator
from dataclasses import replace

from suite.reference import compare
from suite.reference.script.matching import Matching
from suite.reference.script.protocol import Repeated
from suite.reference.updates import follow
from suite.schema.record import Comparison
from suite.trace.arrays import Named, keyed
from suite.trace.kinds import Key, Kind
from suite.trace.steps import Held, Snapshot

TELLING = Kind.WEIGHT, Kind.STATE, Kind.GRADIENT, Kind.LEARNING_RATE


def by_copy(now: Snapshot, old: Named, copy: Repeated, matching: Matching) -> Iterator[Comparison]:
    """The copy was given the run's gradients, and has the script's own optimizer."""
    state = {
        key._replace(name=matching.names[key.name]): matching.restored(key.name, array)
        for key, array in copy.state.items()
    }
    new = compare.precise(keyed(Kind.WEIGHT, matching.to_run(copy.weights)) | state)
    yield from compare.update(now, now.at_update(), old, {name: new[name] for name in new if name in old}, state)
    for name, gradient in matching.to_run(copy.clipped).items() if not now.ranks[0].overflow else ():
        found = compare.tensor("update", now, Key(Kind.CLIPPED_GRADIENT, name), compare.constant(gradient))
        yield replace(found, precision=now.ranks[0].script.precision)


def by_recipes(now: Snapshot, alive: Callable[[], None]) -> list[Comparison]:
    """Each rank's, from its own gradients, so that a wrong exchange is not blamed on the optimizer.

    The old optimizer state is used up: `now` no longer has it afterwards, and the new takes its room.
    """
    distinct, found = dict[object, tuple[int, Snapshot]](), dict[tuple[str, str | None], list[Comparison]]()
    for number, rank in enumerate(now.ranks):
        telling = {key: held for key, held in rank.tensors.items() if key.kind in TELLING}
        own = replace(rank, tensors={key: Held(held.digest) for key, held in telling.items()})  # parts as wholes
        given = frozenset(telling.items()), pickle.dumps(rank.script.recipes)
        distinct.setdefault(given, (number, Snapshot([own], now.arrays)))
    states = [alone.whole(Kind.STATE, old=True) for _, alone in distinct.values()]
    now.forget(lambda key: key.old and key.is_moment)
    followed = []
    for (number, alone), state in zip(distinct.values(), states, strict=True):
        old, gradients = alone.named(Kind.WEIGHT, old=True), alone.named(Kind.GRADIENT)
        for recipe in alone.ranks[0].script.recipes:
            followed.append((number, alone, old, follow(recipe, old, state, gradients, alive, now.recognised)))
    now.complete()  # the ranks need not wait for the comparison
    for number, alone, old, (new, state) in followed:
        for each in compare.update(alone, alone.at_update(), old, new, state):
            found.setdefault((each.kind, each.tensor), []).append(replace(each, rank=number))
    return list(map(compare.worst, found.values()))
