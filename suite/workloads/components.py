"""Build the model, strategy or fault that a YAML file names."""

from __future__ import annotations

import inspect
import pkgutil
from typing import Any

from suite.errors import UsageError, suggestion
from suite.schema.case import Component

_TYPES: dict[str, tuple[type, ...]] = {
    "int": (int,),
    "float": (int, float),
    "bool": (bool,),
    "str": (str,),
    "list": (list,),
}


def build(group: str, component: Component, *arguments: Any) -> Any:
    """Call the component's `_target_`. What is wrong with its config is a usage error; what is in its code is not."""
    factory = _resolve(group, component.target)
    signature = inspect.signature(factory)
    open_ended = any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values())
    for key, value in component.options.items():
        if key in signature.parameters:
            _check_type(f"{group}.{key}", value, signature.parameters[key].annotation)
        elif not open_ended:
            raise UsageError(f"{group}.{key} is not a key of {component.name}.{suggestion(key, signature.parameters)}")
    try:
        signature.bind(*arguments, **component.options)
    except TypeError as error:
        raise UsageError(f"{group}={component.name}: {error}.") from None
    try:
        return factory(*arguments, **component.options)
    except ValueError as error:
        raise UsageError(f"{group}={component.name}: {error}.") from None


def _resolve(group: str, target: str) -> Any:
    module, _, name = target.rpartition(".")
    try:
        found = getattr(pkgutil.resolve_name(f"{module}:"), name, None) if module else None
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise  # the module is there, and one of its own imports is not
        found = None
    if found is None and target.startswith("suite."):
        remedy = "In a copy of a built-in option's file, write `defaults: [THAT_OPTION, _self_]` in its place."
        raise UsageError(f"{group}._target_ is {target}, which this release of the suite does not have. {remedy}")
    if found is None:
        raise UsageError(f"{group}._target_ is {target}, which cannot be imported from the working directory.")
    return found


def _check_type(key: str, value: Any, annotation: Any) -> None:
    name = annotation if isinstance(annotation, str) else getattr(annotation, "__name__", "")
    expected = name.partition("[")[0]
    if "|" not in name and expected in _TYPES and type(value) not in _TYPES[expected]:
        raise UsageError(f"{key} must be of type {expected}, not {value!r}.")
