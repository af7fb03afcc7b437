"""Hydra, set up for one version's config."""

from __future__ import annotations

import contextlib
import difflib
import shlex
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml
from hydra import version

# Hydra's public API has one global search path, and each version needs its own. It cannot start a launcher either.
from hydra._internal.callbacks import Callbacks
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.hydra import Hydra
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, OverrideType
from hydra.core.plugins import Plugins
from hydra.errors import HydraException, MissingConfigException
from hydra.plugins.launcher import Launcher
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from suite.config import cases, folders, mistakes, overrides, schema
from suite.config.tree import USER_CONFIG
from suite.errors import UsageError, suggestion
from suite.schema.case import Case, Tree, flatten

CONFIG = folders.PRIMARY
CONFIG_ERRORS = HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError, TypeError, OSError


class NoSuchOptionError(UsageError):
    def __init__(self, group: str, name: str, known: list[str]) -> None:
        super().__init__(f"{group}={name} does not exist.{suggestion(name, known)} Choose from: {', '.join(known)}.")
        self.group = group


class Composer:
    def __init__(self, tree: Tree, config_dir: str | None = None, home: Tree | None = None) -> None:
        """`home` is the working tree, against which paths were typed, if `tree` is another version."""
        self.tree, self._home = tree, home or tree
        version.setbase("1.3")
        schema.register()
        Plugins.instance().register(folders.Folder)
        self._folders = _user_folders(tree, self._home, config_dir)
        search_path = create_config_search_path(f"folder://{tree.conf}")
        for folder in self._folders:
            search_path.prepend(folders.USER, f"folder://{folder}", SearchPathQuery(provider="main"))
        self._loader = ConfigLoaderImpl(search_path)
        self.hydra = Hydra("suite", self._loader)
        self.needs_launcher = False
        """Whether a case composed so far asks anything of Hydra's launcher, such as a callback."""
        self._last: tuple[list[str], DictConfig | None] = [], None

    def compose(self, typed: list[str]) -> DictConfig:
        for key in map(overrides.key_of, typed):
            folders.refuse_misnamed(self._folders, key, str(overrides.value_of(typed, key)))
        try:
            return self._load(typed)
        except CONFIG_ERRORS as error:
            raise self._refusal(error, typed) from None

    def _load(self, typed: list[str]) -> DictConfig:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return self._loader.load_configuration(CONFIG, list(map(overrides.for_hydra, typed)), RunMode.RUN)

    def case(self, typed: list[str]) -> tuple[Case, str]:
        """The case, and its resolved config as YAML."""
        config = self._varied(typed) or self.compose(typed)
        self._last = typed, config
        try:
            sweeper, swept = (OmegaConf.select(config, f"hydra.sweeper.{key}") for key in ("_target_", "params"))
            values = {str(key): _plain(config, str(key)) for key in config if key != "hydra"}
        except OmegaConfBaseException as error:
            raise self._refusal(error, typed) from None
        if swept or not str(sweeper).endswith(".BasicSweeper"):
            raise UsageError("hydra.sweeper is not used. Sweep with -m, or list the cases in a matrix.")
        basic = config.hydra.launcher._target_.endswith(".BasicLauncher") and not config.hydra.callbacks
        self.needs_launcher |= not basic or any(overrides.key_of(each).startswith("hydra") for each in typed)
        case = cases.build(values, dict(config.hydra.runtime.choices), typed, self.tree, self._home)
        return case, yaml.safe_dump(values, sort_keys=False, allow_unicode=True)

    def _varied(self, typed: list[str]) -> DictConfig | None:
        """The last case's config with this one's values, if nothing else differs. Composing takes ten times as long."""
        (before, config), self._last = self._last, ([], None)
        keys = list(map(overrides.key_of, typed))
        if config is None or keys != list(map(overrides.key_of, before)) or _reads_hydra(config):
            return None
        changed = [(old, new) for old, new in zip(before, typed, strict=True) if old != new]
        parser = OverridesParser.create(self._loader)
        with contextlib.suppress(*CONFIG_ERRORS):  # composing words the mistake
            parsed = [parser.parse_overrides(list(map(overrides.for_hydra, pair))) for pair in changed]
            if all(self._sets_one_value(each, keys) for pair in parsed for each in pair):
                for _, new in parsed:
                    OmegaConf.update(config, new.key_or_group, new.value())
                return config
        return None

    def _sets_one_value(self, override: Override, keys: list[str]) -> bool:
        """Whether it sets a scalar that no other override touches, and chooses no file."""
        key = override.key_or_group
        plain = override.type is OverrideType.CHANGE and not override.package and not key.startswith("hydra")
        value = override.value()
        scalar = isinstance(value, int | float) or (isinstance(value, str) and "${" not in value)
        touching = [other for other in keys if f"{other}.".startswith(f"{key}.") or key.startswith(f"{other}.")]
        return plain and scalar and list(filter(self._is_value, touching)) == [key]

    def _is_value(self, key: str) -> bool:
        return not self._loader.repository.group_exists(key)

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

    def _rows(self, typed: list[str]) -> list[list[str]]:
        config, name = self.compose(typed), typed[0]
        matrix = config.get("matrix") or {}
        known = [*map(str, config), *self._loader.list_groups("")]
        for key in map(str, matrix):
            if difflib.get_close_matches(key.partition(".")[0].lower(), known, cutoff=0.85):
                raise UsageError(f"{name} has `{key}` beside `cases`, where it sets nothing. Put it in each row.")
        try:
            rows = _plain(matrix, "cases") if "cases" in matrix else None
        except OmegaConfBaseException as error:
            raise UsageError(f"{name}: {self._refusal(error, typed)}") from None
        if not isinstance(rows, list) or not rows or not all(isinstance(row, str) for row in rows):
            raise UsageError(f"{name} needs `cases`: a list with a line of overrides for each row.")
        try:
            return [shlex.split(row) for row in rows]
        except ValueError as error:
            raise UsageError(f"{name} has a row that cannot be split: {error}.") from None

    def options(self, group: str) -> list[str]:
        return self._loader.get_group_options(group)

    def launcher(self, config: DictConfig, task: Callable[[DictConfig], Any]) -> Launcher:
        context = HydraContext(self._loader, Callbacks(config))
        return Plugins.instance().instantiate_launcher(hydra_context=context, task_function=task, config=config)

    def _refusal(self, error: Exception, typed: list[str]) -> UsageError:
        if isinstance(error, MissingConfigException) and "/" in (error.missing_cfg_file or ""):
            group, _, name = str(error.missing_cfg_file).rpartition("/")
            return NoSuchOptionError(group, name, self.options(group))
        return UsageError(mistakes.explained(error, lambda: self._keys(typed)))

    def _keys(self, typed: list[str]) -> list[str]:
        groups = self._loader.list_groups("")
        chosen = [override for override in typed if overrides.key_of(override) in groups]
        try:
            values: Any = OmegaConf.to_container(self._load(chosen))
        except CONFIG_ERRORS:  # the mistake is in one of those
            values = {}
        return [*groups, *(key for key, _ in flatten(values) if not key.startswith("hydra."))]


def _reads_hydra(config: DictConfig) -> bool:
    """Hydra's own node lists the overrides, and only composing brings that up to date."""
    values: Any = OmegaConf.to_container(config)
    return "${hydra" in repr(values | {"hydra": None})


def _plain(config: Any, key: str) -> Any:
    value = config[key]
    return OmegaConf.to_container(value, resolve=True, throw_on_missing=True) if OmegaConf.is_config(value) else value


def _user_folders(tree: Tree, home: Tree, config_dir: str | None) -> list[Path]:
    """In order of precedence."""
    if not config_dir:
        usual = dict.fromkeys([Path(tree.workdir, USER_CONFIG), Path(tree.root, USER_CONFIG)])
        return [folder for folder in usual if folder.is_dir()]
    folder = Path(home.workdir, config_dir).resolve()
    if not folder.is_dir():
        raise UsageError(f"--config-dir {config_dir} is not a folder.")
    if folder.is_relative_to(home.root):
        folder = tree.root / folder.relative_to(home.root)
    return [folder] if folder.is_dir() else []
