"""Folders of YAML files as Hydra's sources: the user's come first, and a file that cannot be read is named."""

from __future__ import annotations

import functools
import io
from pathlib import Path
from typing import Any

import yaml
from hydra.core.object_type import ObjectType
from hydra.plugins.config_source import ConfigResult, ConfigSource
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
        file = self._file(config_path)
        try:
            if file.stat().st_size > MOST_BYTES:
                raise UsageError(f"{file} is larger than the limit of {MOST_BYTES >> 20} MiB.")
            text = file.read_text(encoding="utf-8-sig")
            config, header = OmegaConf.create(_parsed(text)), self._get_header_dict(text[:512])
            return ConfigResult(self.provider, self.full_path(), config, header)
        except UnicodeDecodeError:
            raise UsageError(f"{file} is not UTF-8 text. Save it as UTF-8.") from None
        except (yaml.YAMLError, OmegaConfBaseException, OSError, ValueError, RecursionError) as error:
            cause = " ".join(str(error).replace('in "<file>", ', "").split())[:300]
            raise UsageError(f"{file} cannot be read as UTF-8 YAML: {cause}") from None

    def _file(self, config_path: str) -> Path:
        return Path(self.path, config_path if config_path.endswith(".yaml") else f"{config_path}.yaml")

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        found: list[str] = []
        for entry in Path(self.path, config_path).iterdir():
            self._list_add_result(found, str(Path(config_path, entry.name)), entry.name, results_filter)
        return sorted(set(found))


@functools.cache
def _parsed(text: str) -> Any:
    """Hydra reads each file twice for every case, and parsing is the slow part."""
    return OmegaConf.to_container(OmegaConf.load(io.StringIO(text)))


def refuse_misnamed(folders: list[Path], group: str, option: str) -> None:
    """Hydra passes over `mine.yml`, and would take a built-in option of that name without a word."""
    if any((folder / group / f"{option}.yaml").is_file() for folder in folders):
        return
    for folder in folders:
        for ending in ".yml", ".YML", ".YAML", ".yaml.txt":
            if (file := folder / group / f"{option}{ending}").is_file():
                raise UsageError(f"Hydra reads only files that end in .yaml. Rename {file} to {option}.yaml.")
