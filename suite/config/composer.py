"""Hydra, set up for one version's config."""

from __future__ import annotations

import contextlib
import difflib
import functools
import io
import re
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

from suite.config import cases, folders, mistakes, overrides, project, schema
from suite.config.command_line import as_overrides
from suite.config.tree import USER_CONFIG
from suite.errors import UsageError, suggestion
from suite.redaction import concealed, masked, secrets
from suite.schema.case import Case, Tree, flatten

CONFIG = folders.PRIMARY
VERSION = "1.3"
VARYING = "model", "strategy", "optimizer", "fault", "hydra/launcher"
"""The groups whose options differ in their keys."""
KIND = "name", "_target_"
"""The keys that say which of its group an option is. `optimizer=sgd` outranks the project's `optimizer.name`."""
IN_PLACE_OF = {"model.command": ("model.file", "model.args"), "model.file": ("model.command",)}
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
        self._groups = [*self._loader.list_groups(""), *self.groups("hydra")]
        self._sections: tuple[str, ...] | None = None
        self._chosen: dict[tuple[str, ...], Any] = {}
        """The config that each choice of options gives."""

    @functools.cached_property
    def _project(self) -> dict[str, project.Setting]:
        """Read at first use, so that a mistake in another version's file counts against that version's cases."""
        found, wanted = project.read(self._folders), self._sections
        return {key: each for key, each in found.items() if not wanted or re.split("[./]", key)[0] in wanted}

    def for_built_in_cases(self) -> Composer:
        """Keep what project.yaml says of the machine and the limits, and not what it says of the user's training."""
        self._sections = "device", "python", "launcher", "compat", "hydra", "timeout", "timing", "memory"
        return self

    def compose(self, typed: list[str]) -> DictConfig:
        try:
            return self._load(self._in_full(typed))
        except CONFIG_ERRORS as error:
            raise self._refusal(error, typed) from None

    def _load(self, given: list[str]) -> DictConfig:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return self._loader.load_configuration(CONFIG, given, RunMode.RUN)

    def _in_full(self, typed: list[str]) -> list[str]:
        """What Hydra is given: the overrides of project.yaml, and then those typed."""
        choices = self._choices(typed)
        settled = [overrides.key_of(each) for each in typed if each.startswith("+")]  # Hydra adds only what is new
        settled += [f"{overrides.key_of(each)}.{kind}" for each in filter(self._chooses, typed) for kind in KIND]
        settled += [key for each in typed for key in IN_PLACE_OF.get(overrides.key_of(each), ())]
        keys = {key: each for key, each in self._project.items() if key not in (*self._groups, *settled)}
        shared = project.overrides(keys, self._config_of(choices), self._keys_of_options) if keys else []
        return [*choices, *shared, *(overrides.for_hydra(each) for each in typed if not self._chooses(each))]

    def _chooses(self, override: str) -> bool:
        return overrides.key_of(override) in self._groups and not override.partition("=")[2].startswith("{")

    def _choices(self, typed: list[str]) -> tuple[str, ...]:
        shared = [f"{key}={each.value}" for key, each in self._project.items() if each.value is not None]
        chosen = {overrides.key_of(each): each for each in [*shared, *typed] if self._chooses(each)}
        return tuple(map(overrides.for_hydra, chosen.values()))

    def _config_of(self, choices: tuple[str, ...]) -> Any:
        if choices not in self._chosen:
            self._chosen[choices] = OmegaConf.to_container(self._load(list(choices)))
        return self._chosen[choices]

    def _keys_of_options(self, key: str) -> set[str]:
        """All that the options of the key's group have between them."""
        found: set[str] = set()
        for group in VARYING:
            section = f"{group.replace('/', '.')}."
            for path in [f"{group}/{name}" for name in self.options(group)] if key.startswith(section) else []:
                loaded = next(each for each in self._loader.get_sources() if each.is_config(path)).load_config(path)
                values = OmegaConf.to_container(loaded.config)
                prefix = "" if loaded.header["package"] == "_global_" else section
                found.update(dict(flatten(cast(Any, values), prefix)) if isinstance(values, dict) else ())
        return found

    def case(self, typed: list[str]) -> tuple[Case, str]:
        """The case, and its resolved config as YAML, without secrets."""
        config = self.compose(typed)
        try:
            sweeper, swept = (OmegaConf.select(config, f"hydra.sweeper.{key}") for key in ("_target_", "params"))
            values = {str(key): _plain(config, str(key)) for key in config if key != "hydra"}
        except OmegaConfBaseException as error:
            raise self._refusal(error, typed) from None
        if swept or not str(sweeper).endswith(".BasicSweeper"):
            raise UsageError("hydra.sweeper is not used. Sweep with -m, or list the cases in a matrix.")
        shown = concealed(values)
        try:
            case = cases.build(values, dict(config.hydra.runtime.choices), typed, self.tree, self._home)
        except UsageError as refusal:
            raise self._with_file(refusal, typed) from None
        return case, yaml.safe_dump(shown, sort_keys=False, allow_unicode=True)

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
        known = [*map(str, config), *self._groups]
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
            return [as_overrides(shlex.split(row)) for row in rows]
        except ValueError as error:
            raise UsageError(f"{name} has a row that cannot be split: {error}.") from None

    def groups(self, parent: str) -> list[str]:
        return [f"{parent}/{name}" for name in self._loader.list_groups(parent)]

    def options(self, group: str) -> list[str]:
        return self._loader.get_group_options(group)

    def shown(self, flags: list[str], typed: list[str]) -> str:
        """What a Hydra application prints for such flags as `--cfg job`."""
        concealed(OmegaConf.to_container(self.compose(typed)))  # finds its secrets, and any mistake
        application = hydra.main(None, CONFIG, VERSION)(lambda config: None)
        argv, sys.argv = sys.argv, ["suite", *self._in_full(typed), *flags]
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
        return masked(text.getvalue(), secrets())

    def launcher(self, rows: list[list[str]], folder: Path, task: Callable[[DictConfig], None]) -> Callable[[], Any]:
        """A function that has Hydra's launcher call `task` for each row. The first row chooses the launcher."""
        # A job has its case already, and Hydra would print its secrets, save them, or name a folder after them.
        rows = [[each for each in self._in_full(row) if _may_show(each)] for row in rows]
        config = self._load([overrides.for_hydra(f"hydra.sweep.dir={folder}"), *rows[0]])
        if "submitit_folder" in config.hydra.launcher:
            # submitit makes a job's own folder after sbatch returns, and Slurm fails a job that starts without it.
            config.hydra.launcher.submitit_folder = config.hydra.launcher.submitit_folder.removesuffix("/%j")
            from suite.config import slurm  # only that launcher brings submitit

            slurm.watch_queue()
        context = HydraContext(self._loader, cast(Any, JobCallbacks(config)))
        launcher = Plugins.instance().instantiate_launcher(hydra_context=context, task_function=task, config=config)
        given_to_all = set(config.hydra.overrides.hydra)
        return lambda: launcher.launch([[each for each in row if each not in given_to_all] for row in rows], 0)

    def _refusal(self, error: Exception, typed: list[str]) -> UsageError:
        refusal: UsageError
        if isinstance(error, MissingConfigException) and "/" in (error.missing_cfg_file or ""):
            group, _, name = str(error.missing_cfg_file).rpartition("/")
            refusal = NoSuchOptionError(group, name, self.options(group))
        else:
            refusal = UsageError(mistakes.explained(error, lambda: self._keys(typed)))
        return self._with_file(refusal, typed)

    def _with_file(self, refusal: UsageError, typed: list[str]) -> UsageError:
        key = re.split("[=: ]", str(refusal))[0]
        if key in self._project and key not in map(overrides.key_of, typed):
            refusal.args = (f"{self._project[key].file}: {refusal}",)
        return refusal

    def _keys(self, typed: list[str]) -> list[str]:
        try:
            values = self._config_of(self._choices(typed))
        except CONFIG_ERRORS:  # the mistake is in one of those
            values = {}
        return [key for key in [*self._groups, *dict(flatten(values))] if not key.startswith("hydra.")]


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


def _may_show(override: str) -> bool:
    return overrides.key_of(override).startswith("hydra") or concealed(override) == override


def _plain(config: Any, key: str) -> Any:
    value = config[key]
    return OmegaConf.to_container(value, resolve=True, throw_on_missing=True) if OmegaConf.is_config(value) else value


def _user_folders(tree: Tree, home: Tree, config_dir: str | None) -> list[Path]:
    """In order of precedence."""
    spelled = re.compile(USER_CONFIG.replace("_", "[-_]"), re.IGNORECASE)
    tops = map(Path, (tree.workdir, tree.root))
    found = [each for top in tops for each in sorted(top.glob("[Ss]*"), reverse=True) if spelled.fullmatch(each.name)]
    if config_dir:
        named = Path(home.workdir, config_dir).resolve()
        if not named.is_dir():
            raise UsageError(f"--config-dir {config_dir} is not a folder.")
        found.insert(0, tree.root / named.relative_to(home.root) if named.is_relative_to(home.root) else named)
    return [folder for folder in dict.fromkeys(found) if folder.is_dir()]
