"""Folders of YAML files as Hydra's sources: the user's come first, and a file that cannot be read is named."""

from __future__ import annotations

import contextlib
import functools
import io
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


class Folder(ConfigSource):
    @staticmethod
    def scheme() -> str:
        return "folder"

    def available(self) -> bool:
        return self.is_group("")

    def is_group(self, config_path: str) -> bool:
        return Path(self.path, config_path).is_dir()

    def is_config(self, config_path: str) -> bool:
        file = self._file(config_path)
        # `--config-dir` may name the folder of the user's own Hydra application, whose config.yaml is not for us.
        return file.is_file() and not (self.provider == USER and file == self._file(PRIMARY))

    def load_config(self, config_path: str) -> ConfigResult:
        values, package = read(self._file(config_path))
        return ConfigResult(self.provider, self.full_path(), OmegaConf.create(values), {"package": package})

    def _file(self, config_path: str) -> Path:
        return Path(self.path, config_path if config_path.endswith(".yaml") else f"{config_path}.yaml")

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        folder = Path(self.path, config_path)
        groups = {each.name for each in folder.iterdir() if each.is_dir()} - {"__pycache__"}
        options = {each.stem for each in folder.glob("*.yaml") if self.is_config(str(Path(config_path, each.name)))}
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


def read(file: Path) -> tuple[Any, str | None]:
    """Its values, and the package that a `# @package` line at its top names."""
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
    header = re.match(r"\s*#\s*@package\s+(\S+)", text)
    return OmegaConf.to_container(OmegaConf.load(io.StringIO(text))), header[1] if header else None


def refuse_misnamed(folders: list[Path], group: str, option: str) -> None:
    """Hydra passes over `mine.yml`, and would take a built-in option of that name without a word."""
    if any((folder / group / f"{option}.yaml").is_file() for folder in folders):
        return
    for folder in folders:
        for ending in ".yml", ".YML", ".YAML", ".yaml.txt":
            if (file := folder / group / f"{option}{ending}").is_file():
                raise UsageError(f"Hydra reads only files that end in .yaml. Rename {file} to {option}.yaml.")
