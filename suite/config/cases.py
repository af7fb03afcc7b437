"""From a composed config to a `Case`, refusing all that can be refused without Paddle."""

from __future__ import annotations

import dataclasses
import os
import shutil
import typing
from pathlib import Path
from typing import Any

from suite.case import Case, Component, Mesh, Plan, Settings, Tree, flatten
from suite.config import schema
from suite.errors import UsageError, suggestion

AXES = "dp", "mp", "pp"


def build(values: dict[str, Any], choices: dict[str, Any], typed: list[str], tree: Tree, home: Tree) -> Case:
    values = {key: dict(value) if isinstance(value, dict) else value for key, value in values.items()}
    model, strategy, fault, _ = (values.pop(group) for group in schema.GROUPS)
    values["world_size"] = strategy.pop("world_size", values["world_size"])
    schema.check_ranges(dict(flatten(values)))
    _resolve_paths(values, model, home)
    if (reads := model.pop("reads", None)) and values["data"]["root"] and values["data"]["name"] == "synthetic":
        values["data"]["name"] = reads  # the model says what data.root holds
    environment = strategy.pop("environment", {}) | model.pop("environment", {})
    mesh = _filled(Mesh, {key: strategy.pop(key) for key in (*AXES, "micro_batches") if key in strategy}, "strategy")
    plan = _filled(Plan, model.pop("plan", None) or {}, "model.plan")
    fault.pop("selftest", None)
    injected = fault.pop("enabled", True) and fault
    case = Case(
        **vars(_filled(Settings, values, "")),
        model=_component("model", choices, model),
        strategy=_component("strategy", choices, strategy),
        fault=_component("fault", choices, fault) if injected else None,
        mesh=mesh,
        plan=plan,
        environment={name: str(value) for name, value in environment.items()},
        tree=tree,
        overrides=typed,
    )
    _check_mesh(case)
    _check_batch(case)
    if case.verify.resume and case.steps < 2:
        raise UsageError("verify.resume=true needs steps of at least 2.")
    return case


def _filled(kind: Any, values: Any, key: str) -> Any:
    """A frozen dataclass from a mapping, with an error for a key that it lacks or a value of another type."""
    if not dataclasses.is_dataclass(kind):
        plain = typing.get_origin(kind) or kind
        if plain in (int, list, dict) and type(values) is not plain:
            raise UsageError(f"{key} must be of type {plain.__name__}, not {values!r}.")
        return values
    hints, prefix = typing.get_type_hints(kind), f"{key}." if key else ""
    for name in _filled(dict, values, key):
        if name not in hints:
            raise UsageError(f"{prefix}{name} is not a config key.{suggestion(str(name), hints)}")
    return kind(**{name: _filled(hints[name], value, prefix + name) for name, value in values.items()})  # type: ignore[operator]


def _component(group: str, choices: dict[str, Any], values: dict[str, Any]) -> Component:
    name, target = str(choices[group]), values.pop("_target_", None)
    if not isinstance(target, str):
        cause = " Is its `# @package` line the first, with no byte-order mark before it?" if group in values else ""
        raise UsageError(f"{group}/{name}.yaml has no _target_.{cause}")
    return Component(name, target, values)


def _resolve_paths(values: dict[str, Any], model: dict[str, Any], home: Tree) -> None:
    """Hydra and the workers change directory, so paths are settled here."""

    def absolute(path: str) -> str:
        return os.path.normpath(Path(home.workdir, Path(path).expanduser()))  # a venv's python is a link: keep it

    for section, key in (values, "out"), (values["data"], "root"), (values["baseline"], "dir"):
        section[key] = section[key] and absolute(section[key])
    for key in "python", "against_python":
        if typed := values[key]:
            values[key] = shutil.which(absolute(typed) if "/" in typed else typed)
            if values[key] is None:
                raise UsageError(f"{key}={typed} is not an interpreter that can be run.")
    if "file" in model:
        # By its place in the repository, which every clone and commit agrees on.
        file = Path(absolute(str(model["file"]))).resolve()
        model["file"] = str(file.relative_to(home.root) if file.is_relative_to(home.root) else file)


def _check_mesh(case: Case) -> None:
    degrees = dataclasses.asdict(case.mesh)
    for name, degree in degrees.items():
        if degree < 1:
            raise UsageError(f"strategy.{name}={degree} is out of range: it must be at least 1.")
    product = case.mesh.dp * case.mesh.mp * case.mesh.pp
    if product != case.world_size:
        factors = " x ".join(f"strategy.{axis}={degrees[axis]}" for axis in AXES)
        raise UsageError(f"{factors} makes {product} ranks, but world_size={case.world_size}.")
    if case.world_size % case.nodes:
        raise UsageError(f"world_size={case.world_size} cannot be spread evenly over {case.nodes} nodes.")
    if case.ranks_per_node > (most := schema.MOST_RANKS_PER_NODE):
        raise UsageError(f"world_size={case.world_size} is over the limit of {most} ranks a node.")


def _check_batch(case: Case) -> None:
    needed = case.mesh.dp * case.pieces
    shares = f"{case.mesh.dp} data-parallel ranks" + (f" x {case.pieces} micro-batches" if case.pieces > 1 else "")
    if case.batch_size < needed:
        raise UsageError(f"batch_size={case.batch_size} is too small to share among {shares}.")
    if case.mesh.pp > 1 and case.batch_size % needed:
        raise UsageError(f"batch_size={case.batch_size} must divide evenly among {shares} in a pipeline.")
