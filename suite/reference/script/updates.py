"""A script's update, taken again: from its optimizer's recipe where that could be written down, else by its copy.

For a recipe, new optimizers take a few weights each, so that few are in memory.
"""

from __future__ import annotations

import pickle
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import paddle
from paddle.base.framework import EagerParamBase

from suite.capture import layers
from suite.capture.recipes import Recipe
from suite.patches import Patches
from suite.reference import compare
from suite.reference.script.matching import Matching
from suite.reference.script.protocol import Repeated
from suite.schema.record import Comparison
from suite.trace import spill
from suite.trace.arrays import Named, Tensors, keyed
from suite.trace.kinds import Key, Kind
from suite.trace.steps import Held, Snapshot

PORTION = 8 * 2**20
"""Bytes of weights for one optimizer, unless a single weight has more."""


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


def by_recipes(now: Snapshot) -> list[Comparison]:
    """Each rank's, from its own gradients, so that a wrong exchange is not blamed on the optimizer."""
    seen, found = set(), dict[tuple[str, str | None], list[Comparison]]()
    for number, rank in enumerate(now.ranks):
        telling = {key: held for key, held in rank.tensors.items() if key.kind not in (Kind.OWN_GRADIENT, Kind.BUFFER)}
        if (given := (frozenset(telling.items()), pickle.dumps(rank.script.recipes))) not in seen:
            seen.add(given)
            own = replace(rank, tensors={key: Held(held.digest) for key, held in telling.items()})  # parts as wholes
            for each in _of_rank(Snapshot([own], now.arrays)):
                found.setdefault((each.kind, each.tensor), []).append(replace(each, rank=number))
    return list(map(compare.worst, found.values()))


def _of_rank(alone: Snapshot) -> Iterator[Comparison]:
    before = alone.at_update()
    for recipe in alone.ranks[0].script.recipes:
        new, state = follow(recipe, before.whole(Kind.WEIGHT, Kind.STATE), alone.named(Kind.GRADIENT))
        yield from compare.update(alone, before, before.named(Kind.WEIGHT), new, state)


def follow(recipe: Recipe, old: Tensors, gradients: Named) -> tuple[Named, Tensors]:
    """The weights and the optimizer's state after one step from `old`."""
    starts = {name: old[Key(Kind.WEIGHT, name)] for name in recipe.attributes}
    recipe, gradients = _clipped(recipe, {name: gradients[name] for name in starts if name in gradients})
    weights: Named = {}
    state: Tensors = {}
    for portion in _portions(starts):
        named = {name: EagerParamBase.from_tensor(paddle.to_tensor(starts[name])) for name in portion}
        optimizer = _optimizer(recipe, named)
        layers.give_gradients(named, {name: gradients[name] for name in named if name in gradients}, recipe.sparse)
        _step(optimizer, old, named)
        weights |= {name: layers.array(parameter) for name, parameter in named.items()}
        state |= layers.state(optimizer, named)
        vars(optimizer).clear()  # it refers to itself, and would keep its tensors until a garbage collection
    # Slot by slot, as one optimizer lists its state, so that the order of a report does not depend on the portions.
    slots = list(dict.fromkeys(key.slot for key in state))
    return weights, {key: state[key] for key in sorted(state, key=lambda key: slots.index(key.slot))}


def _clipped(recipe: Recipe, gradients: Named) -> tuple[Recipe, Named]:
    """Clipping alone spans weights, so Paddle does it first, group by group. The recipe that is left has none."""
    gradients, sparse = dict(gradients), dict(recipe.sparse)
    for group in recipe.groups or [recipe.options | {"params": list(recipe.attributes)}]:
        if (clip := group.get("grad_clip")) is None:
            continue
        given = {name: gradients[name] for name in group["params"] if name in gradients}
        # Their values are never used, and memory that is not written to costs nothing.
        named = {name: EagerParamBase.from_tensor(paddle.empty(each.shape, each.dtype)) for name, each in given.items()}
        for name, parameter in named.items():
            vars(parameter).update(recipe.attributes[name])
        layers.give_gradients(named, given, recipe.sparse)
        names = {id(parameter): name for name, parameter in named.items()}
        for parameter, gradient in clip([(each, each._grad_ivar()) for each in named.values()]):
            name = names[id(parameter)]
            gradients[name] = layers.dense(gradient, parameter.shape)
            sparse.pop(name, None)
            if gradient.is_selected_rows():
                sparse[name] = gradient.rows(), layers.array(gradient)
    off = {"grad_clip": None}
    groups = [group | off for group in recipe.groups]
    return replace(recipe, options=recipe.options | off, groups=groups, sparse=sparse), gradients


def _portions(weights: Named) -> Iterator[list[str]]:
    portion, size = list[str](), 0
    for name, array in weights.items():
        if portion and size + array.nbytes > PORTION:
            yield portion
            portion, size = [], 0
        portion.append(name)
        size += array.nbytes
    if portion:
        yield portion


def _optimizer(recipe: Recipe, named: layers.Parameters) -> Any:
    names = {parameter.name: name for name, parameter in named.items()}
    callbacks = {
        key: lambda asked, answers=answers: answers[names[asked if isinstance(asked, str) else asked.name]]
        for key, answers in recipe.answers.items()
    }
    groups = [group | {"params": [named[n] for n in group["params"] if n in named]} for group in recipe.groups]
    groups = [group for group in groups if group["params"]]
    parameters = list(map(dict, groups)) or list(named.values())
    optimizer = getattr(paddle.optimizer, recipe.kind)(parameters=parameters, **recipe.options, **callbacks)
    # The recipe has what the script's constructor made of these. Momentum's would drop their decay a second time round.
    for made, group in zip(optimizer._param_groups, groups, strict=False):
        made.update(group)
    for name, parameter in named.items():
        vars(parameter).update(recipe.attributes[name])
    return optimizer


def _step(optimizer: Any, old: Tensors, named: layers.Parameters) -> None:
    """Paddle creates an optimizer's state inside its first step, so that is where it must be filled."""
    names = {parameter.name: name for name, parameter in named.items()}
    prefix = f"{optimizer._name}_" if optimizer._name else ""

    @Patches("a repeated update").around(optimizer, "_add_accumulator")
    def _(create: Any, name: str, param: Any, *arguments: Any, **options: Any) -> Any:
        accumulator = create(name, param, *arguments, **options)
        if (value := old.get(Key(Kind.STATE, names[param.name], prefix + name))) is not None:
            accumulator.set_value(value)
            spill.let_go()
        return accumulator

    optimizer.step()
