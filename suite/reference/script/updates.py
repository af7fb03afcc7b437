"""A script's update, taken again: from its optimizer's recipe where that could be written down, else by its copy.

For a recipe, new optimizers take a few weights each, so that few are in memory.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import paddle
from paddle.base.framework import EagerParamBase

from suite.capture import borrowing, layers
from suite.capture.recipes import Recipe
from suite.patches import Patches
from suite.reference import compare
from suite.reference.script.matching import Matching
from suite.reference.script.protocol import Repeated
from suite.schema.record import Comparison
from suite.trace import spill
from suite.trace.arrays import Array, Named, Tensors, keyed
from suite.trace.kinds import Key, Kind
from suite.trace.steps import Held, Snapshot

PORTION = 8 * 2**20
"""Bytes of weights for one optimizer, unless a single weight has more."""
TELLING = Kind.WEIGHT, Kind.STATE, Kind.GRADIENT, Kind.LEARNING_RATE
GLOBAL = paddle.nn.ClipGradByGlobalNorm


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
    olds = [alone.whole(Kind.WEIGHT, Kind.STATE, old=True) for _, alone in distinct.values()]
    now.forget(lambda key: key.old and key.is_moment)

    def kept(array: Array) -> Array:
        alive()
        return now.recognised(array)

    followed = [
        (number, alone, follow(recipe, old, alone.named(Kind.GRADIENT), kept))
        for (number, alone), old in zip(distinct.values(), olds, strict=True)
        for recipe in alone.ranks[0].script.recipes
    ]
    now.complete()
    for number, alone, (new, state) in followed:
        before = alone.at_update()
        for each in compare.update(alone, before, before.named(Kind.WEIGHT), new, state):
            found.setdefault((each.kind, each.tensor), []).append(replace(each, rank=number))
    return list(map(compare.worst, found.values()))


def follow(
    recipe: Recipe, old: Tensors, gradients: Named, kept: Callable[[Array], Array] = spill.copied
) -> tuple[Named, Tensors]:
    """The weights and the optimizer's state after one step from `old`, out of which the state is taken."""
    starts = {name: old[Key(Kind.WEIGHT, name)] for name in recipe.attributes}
    recipe, factors = _clipped(recipe, {name: gradients[name] for name in starts if name in gradients})
    weights: Named = {}
    state: Tensors = {}
    for portion in _portions(starts):
        named = {name: EagerParamBase.from_tensor(paddle.to_tensor(starts[name])) for name in portion}
        optimizer = _optimizer(recipe, named)
        given = {name: gradients[name] for name in named if name in gradients}
        given |= {name: given[name] * factors[name] for name in given.keys() & factors.keys()}
        layers.give_gradients(named, given, recipe.sparse)
        _step(optimizer, old, named)
        with borrowing.allowed():
            weights |= {name: kept(layers.array(parameter)) for name, parameter in named.items()}
            state |= {key: kept(array) for key, array in layers.state(optimizer, named).items()}
        vars(optimizer).clear()  # it refers to itself, and would keep its tensors until a garbage collection
    # Slot by slot, as one optimizer lists its state, so that the order of a report does not depend on the portions.
    slots = list(dict.fromkeys(key.slot for key in state))
    return weights, {key: state[key] for key in sorted(state, key=lambda key: slots.index(key.slot))}


def _clipped(recipe: Recipe, gradients: Named) -> tuple[Recipe, Named]:
    """Only clipping by the global norm spans weights. Gives a recipe without that, and each gradient's factor."""
    factors: Named = {}

    def without(group: dict[str, Any]) -> dict[str, Any]:
        return group | {"grad_clip": None} if isinstance(group.get("grad_clip"), GLOBAL) else group

    for group in recipe.groups or [recipe.options | {"params": list(recipe.attributes)}]:
        if isinstance(clip := group.get("grad_clip"), GLOBAL):
            factors |= _factors(clip, recipe, {name: gradients[name] for name in group["params"] if name in gradients})
    sparse = {name: (rows, values * factors.get(name, 1)) for name, (rows, values) in recipe.sparse.items()}
    groups = list(map(without, recipe.groups))
    return replace(recipe, options=without(recipe.options), groups=groups, sparse=sparse), factors


def _factors(clip: Any, recipe: Recipe, gradients: Named) -> Named:
    """Paddle clips a 1 in place of each gradient, and is told that gradient's squared norm, so that it rounds alike."""
    pairs, names = [], {}
    for name, gradient in gradients.items():
        weight, one = EagerParamBase.from_tensor(paddle.ones([1], gradient.dtype)), paddle.ones([1], gradient.dtype)
        vars(weight).update(recipe.attributes[name])
        pairs.append((weight, one))
        names[id(one)] = name
    with Patches("a repeated update") as patches:

        @patches.around(paddle.nn.clip, "_squared_l2_norm")
        def _(square: Any, one: paddle.Tensor) -> paddle.Tensor:
            name = names[id(one)]
            if name not in recipe.sparse:
                return square(layers.like(gradients[name], one))
            weight = EagerParamBase.from_tensor(paddle.empty(gradients[name].shape, one.dtype))  # never written to
            with paddle.enable_grad():
                layers.give_gradients({name: weight}, {name: gradients[name]}, recipe.sparse)
            return square(layers.merged_rows(weight._grad_ivar()))

        return {name: factor.numpy()[0] for name, (_, factor) in zip(gradients, clip(pairs), strict=True)}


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
        if (value := old.pop(Key(Kind.STATE, names[param.name], prefix + name), None)) is not None:
            accumulator.set_value(value)
            spill.let_go()
        return accumulator

    optimizer.step()
