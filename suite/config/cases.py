"""From a composed config to a `Case`, refusing all that can be refused without Paddle."""

from __future__ import annotations

import dataclasses
import os
import shutil
import socket
from pathlib import Path
from typing import Any

from suite.config import schema
from suite.config.resizing import resized
from suite.errors import UsageError
from suite.schema.case import ALL, MOST_STEPS, SCRIPT, Case, Component, Launcher, Plan, Settings, Tree, flatten
from suite.trace.mesh import DATA_AXES, MODEL_AXES, Mesh


def build(values: dict[str, Any], choices: dict[str, Any], typed: list[str], tree: Tree, home: Tree) -> Case:
    values = dict(values)
    model, strategy, fault, _ = (schema.typed(dict, values.pop(group, {}), group) for group in schema.GROUPS)
    if "world_size" in strategy:
        values["world_size"] = strategy.pop("world_size")
    to_end = _runs_to_end(values.get("steps"), model)
    values = dataclasses.asdict(schema.typed(Settings, values | ({"steps": 1} if to_end else {})))
    schema.check_ranges(dict(flatten(values)))
    values["steps"] = MOST_STEPS if to_end else values["steps"]
    values["verify"]["resume"] |= values["verify"]["resume_world_size"] is not None
    _check_script(model)
    _resolve_paths(values, model, tree, home)
    if (reads := model.pop("reads", None)) and values["data"]["root"] and values["data"]["name"] == "synthetic":
        values["data"]["name"] = reads  # the model says what data.root holds
    environment = schema.typed(dict, strategy.pop("environment", {}), "strategy.environment")
    environment |= schema.typed(dict, model.pop("environment", {}), "model.environment")
    degrees = {key: _count(key, strategy.pop(key)) for key in (*DATA_AXES, *MODEL_AXES) if key in strategy}
    micro_batches = _count("micro_batches", strategy.pop("micro_batches", 1))
    plan = schema.typed(Plan, model.pop("plan", None) or {}, "model.plan")
    fault.pop("selftest", None)
    injected = fault.pop("enabled", True) and fault
    case = Case(
        **vars(schema.typed(Settings, values)),
        model=_component("model", choices, model),
        strategy=_component("strategy", choices, strategy),
        fault=_component("fault", choices, fault) if injected else None,
        mesh=Mesh(degrees),
        micro_batches=micro_batches,
        plan=plan,
        environment={name: str(value) for name, value in environment.items()},
        tree=tree,
        overrides=typed,
        to_end=to_end,
    )
    _check_mesh(case)
    _check_batch(case)
    if case.verify.resume_world_size:
        _check_resized(resized(case))
    _check_network(case.launcher)
    if case.verify.resume and case.steps < 2:
        raise UsageError("verify.resume=true needs steps of at least 2.")
    return case


def _component(group: str, choices: dict[str, Any], values: dict[str, Any]) -> Component:
    if not choices.get(group):
        raise UsageError(f"{group} is required.")
    name, target = str(choices[group]), values.pop("_target_", None)
    if not isinstance(target, str):
        cause = " Is its `# @package` line above its keys?" if group in values else ""
        raise UsageError(f"{group}/{name}.yaml has no _target_.{cause}")
    return Component(name, target, values)


def _runs_to_end(steps: Any, model: dict[str, Any]) -> bool:
    if steps == ALL and model.get("_target_") != SCRIPT:
        raise UsageError("steps=all needs a script or a command: a model has no end of its own. Give a number.")
    if steps not in (ALL, None) and not str(steps).removeprefix("-").isdecimal():
        raise UsageError(f"steps={steps} is neither a whole number nor all.")
    return steps == ALL


def _check_script(model: dict[str, Any]) -> None:
    if model.get("_target_") != SCRIPT:
        return
    if not isinstance(command := model.get("command"), str | None):
        raise UsageError("model.command must be one line of text, as typed in a shell.")
    if not (command or model.get("file")):
        raise UsageError("model.file is required, or a command, as in: suite run -- python train.py")
    if command and (model.get("file") or model.get("args")):
        raise UsageError("model.command takes the place of model.file and model.args. Give one or the other.")


def _resolve_paths(values: dict[str, Any], model: dict[str, Any], tree: Tree, home: Tree) -> None:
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
    if model.get("file") is not None:
        # By its place in the repository, which every clone and commit agrees on.
        file = Path(absolute(str(model["file"])))
        if file.is_relative_to(home.root):
            file = tree.root / file.relative_to(home.root)  # a link may lead elsewhere in another version
        file = file.resolve()
        roots = [root for root in (tree.root, home.root) if file.is_relative_to(root)]
        model["file"] = str(file.relative_to(roots[0]) if roots else file)


def _count(key: str, value: Any) -> int:
    count = schema.typed(int, value, f"strategy.{key}")
    if count < 1:
        raise UsageError(f"strategy.{key}={count} is out of range: it must be at least 1.")
    return count


def _check_mesh(case: Case) -> None:
    if case.mesh.size != case.world_size:
        factors = " x ".join(f"strategy.{axis}={degree}" for axis, degree in (case.mesh.axes or {"dp": 1}).items())
        raise UsageError(f"{factors} makes {case.mesh.size} ranks, but world_size={case.world_size}.")
    if case.world_size % case.nodes:
        raise UsageError(f"world_size={case.world_size} cannot be spread evenly over {case.nodes} nodes.")
    if case.ranks_per_node > (most := schema.MOST_RANKS_PER_NODE):
        raise UsageError(f"world_size={case.world_size} is over the limit of {most} ranks a node.")


def _check_resized(case: Case) -> None:
    try:
        _check_mesh(case)
        _check_batch(case)
    except UsageError as error:
        raise UsageError(f"On verify.resume_world_size={case.world_size} ranks, {error}") from None


def _check_network(launcher: Launcher) -> None:
    try:
        socket.create_server((launcher.host, 0)).close()
    except OSError as error:
        raise UsageError(f"launcher.host={launcher.host} is not an address of this machine: {error}.") from None
    known = [name for _, name in socket.if_nameindex()]
    if launcher.interface and not set(launcher.interface.split(",")) <= set(known):
        raise UsageError(f"launcher.interface={launcher.interface} is not one of this machine's: {', '.join(known)}.")


def _check_batch(case: Case) -> None:
    if case.is_script:  # it has a batch size of its own
        return
    needed = case.mesh.shards * case.passes
    shares = f"{case.mesh.shards} data-parallel ranks" + (f" x {case.passes} micro-batches" if case.passes > 1 else "")
    if case.batch_size < needed:
        raise UsageError(f"batch_size={case.batch_size} is too small to share among {shares}.")
    if case.mesh["pp"] > 1 and case.batch_size % needed:
        raise UsageError(f"batch_size={case.batch_size} must divide evenly among {shares} in a pipeline.")
