"""`project.yaml`: keys for all of a repository's cases. They become overrides, laid beneath each case's own."""

from __future__ import annotations

import difflib
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from suite.config import folders
from suite.config.overrides import quoted
from suite.config.schema import SCHEMA
from suite.config.tree import USER_CONFIG
from suite.errors import UsageError, suggestion
from suite.schema.case import flatten

NAME = "project"
ANY_KEY = "model.environment.", "strategy.environment.", "model.plan.", "hydra.callbacks.", "hydra.job.env_set."
"""Every case takes any key in these sections."""
PADDLES_KEYS = "optimizer.options.", "strategy.fleet."
"""Only Paddle knows which keys these have, and it refuses the rest."""


@dataclass(frozen=True)
class Setting:
    value: Any
    file: Path
    adds: bool = False
    """It was written `+key`, so it holds where a case lacks the key too."""


def read(searched: list[Path]) -> dict[str, Setting]:
    """By dotted key. The first folder that sets a key decides it, as for any config. One folder must be of one mind."""
    settings: dict[str, Setting] = {}
    for folder in reversed(searched):
        own: dict[str, Setting] = {}
        for file in _files(folder):
            for written, value in _entries(file):
                key = ".".join(part.lstrip("+") for part in written.split("."))
                if key.partition(".")[0] in ("matrix", "cases"):
                    raise UsageError(f"{file}: {key} is not a key of a case. Type `suite gate matrix=NAME`.")
                first = own.setdefault(key, Setting(value, file, key != written))
                if first.value != value:
                    where = f"twice in {file}" if first.file == file else f"in both {first.file} and {file}"
                    raise UsageError(f"{key} is set {where}, to different values. Keep one.")
        settings |= own
    return settings


def _files(folder: Path) -> Iterator[Path]:
    for name, file in folders.named_files(folder):
        if name.lower() == NAME:
            yield file
        elif folder.name == USER_CONFIG and _meant_as_project(name.lower(), file):
            raise UsageError(f"{file} is never read. Keys for every case go in {folder / NAME}.yaml.")


def _meant_as_project(name: str, file: Path) -> bool:
    if name != folders.PRIMARY and not difflib.get_close_matches(name, [NAME], cutoff=0.85):
        return False
    return any(key.partition(".")[0] in SCHEMA.__dataclass_fields__ for key, _ in _entries(file))


def _entries(file: Path) -> Iterator[tuple[str, Any]]:
    values, _ = folders.read(file)
    if not isinstance(values, dict):
        raise UsageError(f"{file} must hold `key: value` lines, not a list.")
    yield from flatten({key: value for key, value in values.items() if key != "defaults"})
    for choice in values.get("defaults") or []:  # Hydra's own way to choose options
        if isinstance(choice, dict):
            yield from ((re.sub(r"^(override +)?/?", "", str(group)), name) for group, name in choice.items())
        elif choice != "_self_":
            raise UsageError(f"{file} cannot include {choice}: its `defaults` may only choose options of groups.")


def overrides(
    settings: dict[str, Setting], config: dict[str, Any], other_options: Callable[[str], set[str]]
) -> Iterator[str]:
    """Those for a case with this `config`. `other_options` gives the keys that the options of a key's group have.

    `model.args` is for the models that have it, and the rest go without. A key that none has is a mistake.
    """
    present = [key for key, _ in flatten(config)]
    for key, setting in settings.items():
        section = next((each for each in PADDLES_KEYS if key.startswith(each)), None)
        if setting.value is None and any(each.startswith(f"{key}.") for each in present):
            continue  # a heading whose lines are commented out
        if setting.adds or _has(config, key) or key.startswith(ANY_KEY):
            yield f"++{key}={_literal(setting.value)}"
        elif key in (known := other_options(key)):
            _refuse_near_miss(key, setting, [each for each in present if each not in settings])
        elif section is None:
            remedy = f" To add it to every case, write +{key}." if known else ""
            raise UsageError(f"{setting.file}: {key} is not a config key.{suggestion(key, [*present, *known])}{remedy}")
        elif _has(config, section.rstrip(".")):
            yield f"++{key}={_literal(setting.value)}"


def _refuse_near_miss(key: str, setting: Setting, present: list[str]) -> None:
    """A slip may happen to be the key of another option."""
    section, _, name = key.rpartition(".")
    names = [each.removeprefix(f"{section}.") for each in present if each.startswith(f"{section}.")]
    if near := difflib.get_close_matches(name, names, n=1, cutoff=0.85):
        remedy = f"Did you mean {section}.{near[0]}? If it is for other cases, put it in their rows of a matrix."
        raise UsageError(f"{setting.file}: {key} is not a key of this case. {remedy}")


def _has(config: Any, key: str) -> bool:
    name, _, rest = key.partition(".")
    return isinstance(config, dict) and name in config and (not rest or _has(config[name], rest))


def _literal(value: Any) -> str:
    """In the grammar of Hydra's overrides."""
    if isinstance(value, list):
        return f"[{','.join(map(_literal, value))}]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_literal(each)}" for key, each in value.items()) + "}"
    return quoted(value) if isinstance(value, str) else "null" if value is None else repr(value)
