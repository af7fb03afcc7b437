"""Hydra, set up for one version's config. Its errors become one line that names the key."""

from __future__ import annotations

import re
import shlex
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml
from hydra import version
from hydra._internal.callbacks import Callbacks
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.hydra import Hydra
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.plugins import Plugins
from hydra.errors import HydraException, MissingConfigException
from hydra.plugins.launcher import Launcher
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from suite.case import Case, Tree, flatten
from suite.config import cases, overrides, schema
from suite.config.tree import USER_CONFIG
from suite.errors import UsageError, suggestion

CONFIG = "config"
CONFIG_ERRORS = HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError, TypeError, OSError


class Composer:
    def __init__(self, tree: Tree, config_dir: str | None = None, home: Tree | None = None) -> None:
        """`home` is the working tree, against which paths were typed, if `tree` is another version."""
        self.tree, self._home = tree, home or tree
        version.setbase("1.3")
        schema.register()
        search_path = create_config_search_path(tree.conf)
        folders = [Path(tree.workdir, USER_CONFIG), Path(tree.root, USER_CONFIG)]
        for folder in dict.fromkeys([Path(tree.workdir, config_dir)] if config_dir else folders):
            if folder.is_dir():
                search_path.prepend("user", f"file://{folder}", SearchPathQuery(provider="schema"))
            elif config_dir and home is None:
                raise UsageError(f"--config-dir {config_dir} is not a folder.")
        self._loader = ConfigLoaderImpl(search_path)
        self.hydra = Hydra("suite", self._loader)

    def compose(self, typed: list[str]) -> DictConfig:
        try:
            return self._load(typed)
        except CONFIG_ERRORS as error:
            raise UsageError(self._explain(error, typed)) from None

    def _load(self, typed: list[str]) -> DictConfig:
        with warnings.catch_warnings(action="ignore"):
            return self._loader.load_configuration(CONFIG, list(map(overrides.for_hydra, typed)), RunMode.RUN)

    def case(self, typed: list[str]) -> tuple[Case, str]:
        """The case, and its resolved config as YAML."""
        config = self.compose(typed)
        try:
            sweeper, swept = (OmegaConf.select(config, f"hydra.sweeper.{key}") for key in ("_target_", "params"))
            job = OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"])
            values: Any = OmegaConf.to_container(job, resolve=True, throw_on_missing=True)
        except OmegaConfBaseException as error:
            raise UsageError(self._explain(error, typed)) from None
        if swept or not str(sweeper).endswith(".BasicSweeper"):
            raise UsageError("hydra.sweeper is not used. Sweep with -m, or list the cases in a matrix.")
        case = cases.build(values, dict(config.hydra.runtime.choices), typed, self.tree, self._home)
        return case, yaml.safe_dump(values, sort_keys=False, allow_unicode=True)

    def sweep(self, typed: list[str], multirun: bool) -> list[list[str]]:
        """Each case's overrides: those typed, laid over each row of the matrix if one is chosen."""
        parser, expanded = OverridesParser.create(self._loader), []
        for chosen in overrides.expand(typed, multirun, parser):
            matrix = [override for override in chosen if overrides.key_of(override) == "matrix"]
            rest = [override for override in chosen if override not in matrix]
            rows = self._rows(matrix) if matrix else [[]]
            expanded += [each for row in rows for each in overrides.expand(row + rest, bool(row), parser)]
            overrides.check_size(len(expanded))
        return list({frozenset(each): each for each in expanded}.values())

    def _rows(self, matrix: list[str]) -> list[list[str]]:
        rows = self.compose(matrix).matrix.get("cases")
        if not OmegaConf.is_list(rows) or not rows or not all(isinstance(row, str) for row in rows):
            raise UsageError(f"{matrix[0]} needs `cases`: a list with a line of overrides for each row.")
        try:
            return [shlex.split(row) for row in rows]
        except ValueError as error:
            raise UsageError(f"{matrix[0]} has a row that cannot be split: {error}.") from None

    def options(self, group: str) -> list[str]:
        return self._loader.get_group_options(group)

    def launcher(self, config: DictConfig, task: Callable[[DictConfig], Any]) -> Launcher:
        context = HydraContext(self._loader, Callbacks(config))
        return Plugins.instance().instantiate_launcher(hydra_context=context, task_function=task, config=config)

    def _explain(self, error: Exception, typed: list[str]) -> str:
        first = str(error).strip().splitlines()[0]
        if isinstance(error, MissingConfigException) and "/" in (error.missing_cfg_file or ""):
            group, _, name = str(error.missing_cfg_file).rpartition("/")
            known = self.options(group)
            return f"{group}={name} does not exist.{suggestion(name, known)} Choose from: {', '.join(known)}."
        if unknown := re.match(r"Could not override '(.*?)'", first):
            return f"{unknown[1]} is not a config key.{suggestion(unknown[1], self._keys(typed))}"
        cause: Any = error.__cause__ if isinstance(error.__cause__, OmegaConfBaseException) else error
        if key := getattr(cause, "full_key", None):
            problem = str(cause).splitlines()[0]
            missing = problem.startswith("Missing mandatory")
            return f"{key} is required." if missing else f"{key}: {problem}."
        return " ".join(str(error).split())[:400]

    def _keys(self, typed: list[str]) -> list[str]:
        groups = self._loader.list_groups("")
        chosen = [override for override in typed if overrides.key_of(override) in groups]
        try:
            values: Any = OmegaConf.to_container(self._load(chosen))
        except CONFIG_ERRORS:  # the mistake is in one of those
            values = {}
        return [*groups, *(key for key, _ in flatten(values) if not key.startswith("hydra."))]
