"""Folders of YAML files as Hydra's sources: the user's come first, and a file that cannot be read is named."""

from __future__ import annotations

import builtins
import contextlib
import functools
import io
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar

import yaml
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.object_type import ObjectType
from hydra.core.plugins import Plugins
from hydra.plugins.config_source import ConfigResult, ConfigSource
from hydra.plugins.search_path_plugin import SearchPathPlugin
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from suite.errors import UsageError

PRIMARY = "config"
USER = "user"
MOST_BYTES = 2**20
YAML = re.compile(r"([^.].*)\.ya?ml(\.txt)?", re.IGNORECASE)
"""Hydra itself knows only `.yaml`, and would take a built-in option in place of `smoke.yml` without a word."""


class Folder(ConfigSource):
    @staticmethod
    def scheme() -> str:
        return "folder"

    def available(self) -> bool:
        return self.is_group("")

    def is_group(self, config_path: str) -> bool:
        return Path(self.path, config_path).is_dir()

    def is_config(self, config_path: str) -> bool:
        # `--config-dir` may name the folder of the user's own Hydra application, whose config.yaml is not for us.
        # project.py reads project.yaml, which the built-in config of an older commit would include as it is.
        not_hydras = self.provider == USER and config_path.removesuffix(".yaml") in (PRIMARY, "project")
        return not not_hydras and bool(self._files(config_path))

    def load_config(self, config_path: str) -> ConfigResult:
        first, *others = self._files(config_path)
        if differing := [each for each in others if read(each) != read(first)]:
            raise UsageError(f"Both {first} and {differing[0]} exist, and they differ. Keep one.")
        values, package = read(first)
        return ConfigResult(self.provider, self.full_path(), OmegaConf.create(values), {"package": package})

    def _files(self, config_path: str) -> builtins.list[Path]:
        path = Path(self.path, config_path.removesuffix(".yaml"))
        return [file for name, file in named_files(path.parent) if name == path.name]

    def list(self, config_path: str, results_filter: ObjectType | None) -> builtins.list[str]:
        folder = Path(self.path, config_path)
        groups = {each.name for each in folder.iterdir() if each.is_dir()} - {"__pycache__"}
        options = {name for name, _ in named_files(folder) if self.is_config(str(Path(config_path, name)))}
        wanted = {ObjectType.GROUP: groups, ObjectType.CONFIG: options, None: groups | options}
        return sorted(wanted[results_filter])


class SearchPath(SearchPathPlugin):
    """Hydra makes its plugins without arguments, so `searching` leaves the folders here."""

    folders: ClassVar[list[tuple[str, Path]]] = []

    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        for provider, folder in self.folders:
            search_path.append(provider, f"{Folder.scheme()}://{folder}")


@contextlib.contextmanager
def searching(users: list[Path], built_in: Path) -> Iterator[None]:
    """A Hydra that starts in this block looks in these folders."""
    for plugin in Folder, SearchPath:
        Plugins.instance().register(plugin)
    SearchPath.folders = [*((USER, folder) for folder in users), ("main", built_in)]
    try:
        yield
    finally:
        SearchPath.folders = []


def named_files(folder: Path) -> list[tuple[str, Path]]:
    """Its YAML files, each after its name without the ending. A link that leads nowhere is one, and `read` says so."""
    matches = map(YAML.fullmatch, sorted(os.listdir(folder)) if folder.is_dir() else ())  # noqa: PTH208 - it is hot
    return [(match[1], folder / match[0]) for match in matches if match]


def read(file: Path) -> tuple[Any, str | None]:
    """Its values, and the package that a `# @package` line above its keys names."""
    try:
        if file.stat().st_size > MOST_BYTES:
            raise UsageError(f"{file} is larger than the limit of {MOST_BYTES >> 20} MiB.")
        return _parsed(file.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise UsageError(f"{file} is not UTF-8 text. Save it as UTF-8.") from None
    except (yaml.YAMLError, OmegaConfBaseException, OSError, ValueError, RecursionError) as error:
        cause = " ".join(str(error).replace('in "<file>", ', "").split())[:300]
        raise UsageError(f"{file} cannot be read as UTF-8 YAML: {cause}") from None


@functools.cache
def _parsed(text: str) -> tuple[Any, str | None]:
    """Hydra reads each file twice for every case, and parsing is the slow part."""
    header = re.match(r"(?:[ \t]*(?:#.*|---)?\n)*?[ \t]*#\s*@package\s+(\S+)", text)
    return OmegaConf.to_container(OmegaConf.load(io.StringIO(text))), header[1] if header else None
