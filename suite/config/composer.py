"""Hydra, set up for one version's config."""

from __future__ import annotations

import contextlib
import difflib
import io
import shlex
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import hydra
import yaml
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.plugins import Plugins
from hydra.errors import HydraException, MissingConfigException
from hydra.experimental.callback import Callback
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from suite.config import cases, folders, mistakes, overrides, schema
from suite.config.tree import USER_CONFIG
from suite.errors import UsageError, suggestion
from suite.schema.case import Case, Tree, flatten

CONFIG = folders.PRIMARY
VERSION = "1.3"
CONFIG_ERRORS = HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError, TypeError, OSError


class NoSuchOptionError(UsageError):
    def __init__(self, group: str, name: str, known: list[str]) -> None:
        super().__init__(f"{group}={name} does not exist.{suggestion(name, known)} Choose from: {', '.join(known)}.")
        self.group = group


class Composer:
    def __init__(self, tree: Tree, config_dir: str | None = None, home: Tree | None = None) -> None:
        """`home` is the working tree, against which paths were typed, if `tree` is another version."""
        self.tree, self._home = tree, home or tree
        self._folders = _user_folders(tree, self._home, config_dir)
        schema.register()
        # Hydra has one search path at a time, and each version needs its own. A loader keeps the one it was made with.
        with folders.searching(self._folders, Path(tree.conf)), hydra.initialize(None, version_base=VERSION):
            self._loader = GlobalHydra.instance().config_loader()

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
        config = self.compose(typed)
        try:
            sweeper, swept = (OmegaConf.select(config, f"hydra.sweeper.{key}") for key in ("_target_", "params"))
            values = {str(key): _plain(config, str(key)) for key in config if key != "hydra"}
        except OmegaConfBaseException as error:
            raise self._refusal(error, typed) from None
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

    def groups(self, parent: str) -> list[str]:
        return [f"{parent}/{name}" for name in self._loader.list_groups(parent)]

    def options(self, group: str) -> list[str]:
        return self._loader.get_group_options(group)

    def shown(self, flags: list[str], typed: list[str]) -> str:
        """What a Hydra application prints for such flags as `--cfg job`."""
        self.compose(typed)  # for the suite's own wording of any error
        application = hydra.main(None, CONFIG, VERSION)(lambda config: None)
        argv, sys.argv = sys.argv, ["suite", *map(overrides.for_hydra, typed), *flags]
        try:
            with (
                folders.searching(self._folders, Path(self.tree.conf)),
                contextlib.redirect_stdout(io.StringIO()) as text,
                contextlib.redirect_stderr(io.StringIO()) as complaint,
            ):
                application()
        except SystemExit as ending:
            if ending.code:
                raise UsageError(" ".join(complaint.getvalue().split())[-400:]) from None
        finally:
            sys.argv = argv
        return text.getvalue()

    def launcher(self, rows: list[list[str]], folder: Path, task: Callable[[DictConfig], None]) -> Callable[[], Any]:
        """A function that has Hydra's launcher call `task` for each row. The first row chooses the launcher."""
        first, *_ = rows = [list(map(overrides.for_hydra, row)) for row in rows]
        config = self._loader.load_configuration(
            CONFIG, [overrides.for_hydra(f"hydra.sweep.dir={folder}"), *first], RunMode.RUN
        )
        if "submitit_folder" in config.hydra.launcher:
            # submitit makes a job's own folder after sbatch returns, and Slurm fails a job that starts without it.
            config.hydra.launcher.submitit_folder = config.hydra.launcher.submitit_folder.removesuffix("/%j")
        context = HydraContext(self._loader, cast(Any, JobCallbacks(config)))
        launcher = Plugins.instance().instantiate_launcher(hydra_context=context, task_function=task, config=config)
        given_to_all = set(config.hydra.overrides.hydra)
        return lambda: launcher.launch([[each for each in row if each not in given_to_all] for row in rows], 0)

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


class JobCallbacks(Callback):
    """Those of `hydra.callbacks`, as one. As in Hydra, they nest, and one that raises does not stop the job."""

    def __init__(self, config: DictConfig) -> None:
        self._callbacks = [hydra.utils.instantiate(each) for each in config.hydra.callbacks.values()]

    def on_job_start(self, config: DictConfig, **more: Any) -> None:
        for callback in self._callbacks:
            with contextlib.suppress(Exception):
                callback.on_job_start(config=config, **more)

    def on_job_end(self, config: DictConfig, job_return: Any, **more: Any) -> None:
        for callback in reversed(self._callbacks):
            with contextlib.suppress(Exception):
                callback.on_job_end(config=config, job_return=job_return, **more)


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
