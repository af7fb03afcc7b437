"""An optimizer, written down so that the reference can take the same step with a new one."""

from __future__ import annotations

import inspect
from dataclasses import dataclass
from typing import Any

import paddle

from suite.capture import layers
from suite.errors import UnsupportedError
from suite.trace.steps import Sparse

Arguments = tuple[tuple[Any, ...], dict[str, Any]]

_PER_PARAMETER = "optimize_attr", "regularizer", "need_clip"
_BY_NAME = "apply_decay_param_fun"
"""The one callback that is given a parameter's name. The others are given the parameter."""


@dataclass(frozen=True)
class Recipe:
    kind: str
    options: dict[str, Any]
    answers: dict[str, dict[str, Any]]
    """What each of the script's callbacks says of each parameter."""
    groups: list[dict[str, Any]]
    attributes: dict[str, dict[str, Any]]
    """By parameter, for all that the optimizer holds."""
    sparse: Sparse
    halves: dict[str, str]
    """The dtype of each parameter that has a master weight."""


def write(optimizer: Any, arguments: Arguments, named: layers.Parameters) -> Recipe:
    """For a process that has none of a script's code. Raises UnsupportedError if that could not take the step."""
    kind = type(optimizer).__name__
    if type(optimizer) is not getattr(paddle.optimizer, kind, None) or kind == "LBFGS" or not any(arguments):
        raise UnsupportedError(f"the reference cannot repeat a step of {kind}")
    if optimizer._accumulators_holder:
        raise UnsupportedError(f"{kind} takes its state from a checkpoint")
    if any(parameter.dtype not in (paddle.float32, paddle.float64) for parameter in named.values()):
        raise UnsupportedError(f"{kind} updates half-precision weights")
    given = inspect.signature(type(optimizer).__init__).bind(optimizer, *arguments[0], **arguments[1]).arguments
    options = {key: value for key, value in given.items() if key not in ("self", "parameters")}
    options["grad_clip"] = optimizer._grad_clip
    if any(_is_callback(options.get(key)) for key in ("grad_clip", "weight_decay")):
        raise UnsupportedError(f"{kind} clips or decays in a way of the script's own")
    recipe = of(optimizer, options, named)
    if not _plain([recipe.options, recipe.answers, recipe.groups, recipe.attributes]):
        raise UnsupportedError(f"{kind} has an option that is neither a plain value nor one of Paddle's classes")
    return recipe


def of(optimizer: Any, options: dict[str, Any], named: layers.Parameters) -> Recipe:
    """Of the step that one of Paddle's optimizers, made with these options, is about to take."""
    options = options | {"learning_rate": float(optimizer.get_lr())}
    callbacks = {key: options.pop(key) for key in list(options) if _is_callback(options[key])}
    answers = {
        key: {name: ask(p.name if key == _BY_NAME else p) for name, p in named.items()}
        for key, ask in callbacks.items()
    }
    names = {id(parameter): name for name, parameter in named.items()}
    groups = [
        group | {"params": [names[id(parameter)] for parameter in group["params"] if id(parameter) in names]}
        for group in optimizer._param_groups
        if isinstance(group, dict)
    ]
    attributes = {
        name: {key: getattr(p, key) for key in _PER_PARAMETER if hasattr(p, key)} for name, p in named.items()
    }
    groups = [group for group in groups if group["params"]]
    halves = {name: layers.dtype_name(p) for name, p in named.items() if p.dtype in layers.HALF}
    sparse = layers.sparse_gradients(named)
    return Recipe(type(optimizer).__name__, options, answers, groups, attributes, sparse, halves)


def _is_callback(option: Any) -> bool:
    return callable(option) and not _plain(option)


def _plain(value: Any) -> bool:
    """Whether it means the same in a process that has none of the script's code."""
    if isinstance(value, dict | list | tuple):
        return all(map(_plain, value.values() if isinstance(value, dict) else value))
    stock = type(value).__module__ in ("paddle.nn.clip", "paddle.regularizer")
    return stock or value is None or isinstance(value, int | float | str)
