"""An optimizer's step, repeated from its recipe. New optimizers take a few weights each, so that few are in memory."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import paddle
from paddle.base.framework import EagerParamBase

from suite.capture import borrowing, layers
from suite.capture.recipes import Recipe
from suite.patches import Patches
from suite.trace import spill
from suite.trace.arrays import Array, Named, Tensors
from suite.trace.kinds import Key, Kind

PORTION = 8 * 2**20
"""Bytes of weights for one optimizer, unless a single weight has more."""
GLOBAL = paddle.nn.ClipGradByGlobalNorm
Elsewhere = Callable[[float], float]
"""From the squared norm of this node's gradients to that of all other nodes'. Every node must call it together."""


def follow(
    recipe: Recipe,
    old: Named,
    old_state: Tensors,
    gradients: Named,
    alive: Callable[[], None] = lambda: None,
    kept: Callable[[Array], Array] = spill.copied,
    elsewhere: Elsewhere | None = None,
) -> tuple[Named, Tensors]:
    """The weights among `old`, and their state, after one step. What it reads of `old_state` it takes out of that.

    A master weight stands for its half-precision one, going in and coming out.
    """
    starts = {name: old[name] for name in recipe.attributes if name in old}
    recipe, factors = _clipped(recipe, {name: gradients[name] for name in starts if name in gradients}, elsewhere)
    weights: Named = {}
    state: Tensors = {}
    for portion in _portions(starts):
        precise = {name: EagerParamBase.from_tensor(paddle.to_tensor(starts[name])) for name in portion}
        optimizer, named = _optimizer(recipe, precise)
        given = {name: gradients[name] for name in named if name in gradients}
        given |= {name: given[name] * factors[name] for name in given.keys() & factors.keys()}
        _resume(optimizer, old_state, precise)
        layers.step(optimizer, named, given, recipe.sparse)
        with borrowing.allowed():
            weights |= {name: kept(layers.array(parameter)) for name, parameter in precise.items()}
            state |= {key: kept(array) for key, array in layers.state(optimizer, precise).items()}
        vars(optimizer).clear()  # it refers to itself, and would keep its tensors until a garbage collection
        alive()
    # Slot by slot, as one optimizer lists its state, so that the order of a report does not depend on the portions.
    slots = list(dict.fromkeys(key.slot for key in state))
    return weights, {key: state[key] for key in sorted(state, key=lambda key: slots.index(key.slot))}


def _clipped(recipe: Recipe, gradients: Named, elsewhere: Elsewhere | None) -> tuple[Recipe, Named]:
    """Only clipping by the global norm spans weights. Gives a recipe without that, and each gradient's factor."""
    factors: Named = {}

    def without(group: dict[str, Any]) -> dict[str, Any]:
        return group | {"grad_clip": None} if isinstance(group.get("grad_clip"), GLOBAL) else group

    for group in recipe.groups or [recipe.options | {"params": list(recipe.attributes)}]:
        if isinstance(clip := group.get("grad_clip"), GLOBAL):
            own = {name: gradients[name] for name in group["params"] if name in gradients}
            factors |= _factors(clip, recipe, own, elsewhere)
    sparse = {name: (rows, values * factors.get(name, 1)) for name, (rows, values) in recipe.sparse.items()}
    groups = list(map(without, recipe.groups))
    return replace(recipe, options=without(recipe.options), groups=groups, sparse=sparse), factors


def _factors(clip: Any, recipe: Recipe, gradients: Named, elsewhere: Elsewhere | None) -> Named:
    """Paddle clips a 1 in place of each gradient, and is told that gradient's squared norm, so that it rounds alike."""
    clipped = [name for name in gradients if recipe.attributes[name].get("need_clip", True)]
    squares = [_square(name, gradients[name], recipe) for name in clipped]
    if elsewhere:
        rest = elsewhere(sum(each.item() for each in squares))
        squares += [paddle.full_like(each, rest) for each in squares[:1]]
    ones = [paddle.ones([1], each.dtype) for each in squares]
    told = dict(zip(map(id, ones), squares, strict=True))
    with Patches("a repeated update") as patches:
        patches.set(paddle.nn.clip, "_squared_l2_norm", lambda one: told[id(one)])
        pairs = clip([(one, one) for one in ones])
    return {name: factor.numpy()[0] for name, (_, factor) in zip(clipped, pairs, strict=False)}


def _square(name: str, gradient: Array, recipe: Recipe) -> paddle.Tensor:
    """By Paddle's own kernel, whose long sums round as the ranks' do."""
    if name in recipe.sparse:
        weight = EagerParamBase.from_tensor(paddle.empty(gradient.shape, gradient.dtype))  # never written to
        layers.give_gradients({name: weight}, {name: gradient}, recipe.sparse)
    tensor = layers.merged_rows(weight._grad_ivar()) if name in recipe.sparse else paddle.to_tensor(gradient)
    spill.let_go()
    return paddle.nn.clip._squared_l2_norm(tensor)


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


def _optimizer(recipe: Recipe, precise: layers.Parameters) -> tuple[Any, layers.Parameters]:
    """With the weights as the model has them."""
    halves = {name: dtype for name, dtype in recipe.halves.items() if name in precise}
    named = precise | {name: EagerParamBase.from_tensor(precise[name].detach().astype(halves[name])) for name in halves}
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
    if recipe.halves:
        optimizer._multi_precision, optimizer._master_weights = True, {named[n].name: precise[n] for n in halves}
    return optimizer, named


def _resume(optimizer: Any, old: Tensors, named: layers.Parameters) -> None:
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
