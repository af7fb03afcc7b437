"""A script's own use of MLflow: it reads from the real store, and writes to one in the sandbox, which is read first.

A SQLite or file store needs none of this, being files like any others. This is the script's MLflow, of any version, so
it is reached only through the modules that the script has imported.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib
import inspect
import os
import sys
import urllib.parse
from pathlib import Path
from types import ModuleType
from typing import Any

from suite.patches import Function
from suite.runtime.sandbox.libraries import Patch, around
from suite.runtime.sandbox.sandbox import Sandbox

READING = "get_", "batch_get_", "list_", "search_", "query_", "calculate_", "supports_"
IDENTIFYING = "run_id", "model_id", "experiment_id", "name", "version"


def patches(sandbox: Sandbox) -> dict[str, Patch]:
    @functools.cache
    def layered(kind: Function, real: Any) -> Any:
        local = type(real).__name__ == "FileStore" or getattr(real, "db_type", None) == "sqlite"
        return real if local else kind(real, sandbox)

    def made(construct: Function, registry: Any, /, *arguments: Any, **options: Any) -> None:
        construct(registry, *arguments, **options)
        if kind := {"mlflow.tracking_store": _Runs, "mlflow.model_registry_store": _Models}.get(registry.group_name):
            get = registry.get_store
            registry.get_store = lambda *given, **more: layered(kind, get(*given, **more))

    def artifacts(module: ModuleType) -> None:
        name = "ArtifactRepositoryRegistry.get_artifact_repository"
        around(module, name, lambda get, /, *given, **more: _with_local_uploads(get(*given, **more), sandbox))

    return {
        "mlflow.tracking.registry": lambda module: around(module, "StoreRegistry.__init__", made),
        "mlflow.store.artifact.artifact_repository_registry": artifacts,
    }


class _Layered:
    MODULE = ""

    def __init__(self, real: Any, sandbox: Sandbox) -> None:
        self._real, self._sandbox, self._files = real, sandbox, importlib.import_module(self.MODULE)
        self._error = sys.modules["mlflow.exceptions"].MlflowException
        address = real.get_host_creds().host if hasattr(real, "get_host_creds") else getattr(real, "db_uri", "")
        folder = sandbox.aside / hashlib.sha256(f"{self.MODULE} {address}".encode()).hexdigest()[:16]
        from unittest import mock  # slow to import, and few scripts come here

        with sandbox.alone(), mock.patch.dict(os.environ, MLFLOW_ALLOW_FILE_STORE="true"):
            self._own = self._files.FileStore(str(folder))  # a database would take each launch seconds to set up

    def __getattr__(self, name: str) -> Any:
        if not callable(real := getattr(self._real, name)):
            return real
        reads = name.lstrip("_").startswith(READING) and "create" not in name
        if not hasattr(self._own, name):
            return real if reads else lambda *arguments, **options: None
        return functools.partial(
            self._search if name.startswith("search_") else self._get if reads else self._set, name
        )

    def _get(self, method: str, /, *arguments: Any, **options: Any) -> Any:
        found = self._attempt(getattr(self._own, method), *arguments, **options)
        return getattr(self._real, method)(*arguments, **options) if found is None else found

    def _search(self, method: str, /, *arguments: Any, **options: Any) -> Any:
        found = getattr(self._real, method)(*arguments, **options)
        given = _by_name(getattr(self._own, method), arguments, options)
        if isinstance(found, list) and not given.get("page_token"):
            own = {_identity(each): each for each in self._attempt(getattr(self._own, method), **given) or ()}
            real = [own.pop(_identity(each), each) for each in found]
            merged = [*real, *own.values()] if given.get("order_by") else [*own.values(), *real]
            found[:] = merged if getattr(found, "token", None) else merged[: given.get("max_results")]
        return found

    def _set(self, method: str, /, *arguments: Any, **options: Any) -> Any:
        self._sandbox.log("withheld", "MLflow")
        with self._sandbox.alone():
            self._bring(_by_name(getattr(self._own, method), arguments, options))
            try:
                return getattr(self._own, method)(*arguments, **options)
            except self._error as error:  # a write to what only the real store has, such as an old run, is dropped
                if error.error_code not in ("RESOURCE_DOES_NOT_EXIST", "NOT_IMPLEMENTED"):
                    raise
            except NotImplementedError:
                pass
        return None

    def _attempt(self, read: Function, /, *arguments: Any, **options: Any) -> Any:
        with contextlib.suppress(self._error, NotImplementedError):
            return read(*arguments, **options)
        return None

    def _bring(self, given: dict[str, Any]) -> None:
        """Copy from the real store what a write with these arguments builds on."""
        raise NotImplementedError

    def _lay_down(self, entity: Any, folders: list[str], **own: Any) -> None:
        """No call of MLflow's can choose an ID or a number, so these are written as a file store keeps them."""
        (folder := Path(self._own.root_directory, *folders)).mkdir(exist_ok=True)
        fields = {key: value for key, value in entity if isinstance(value, str | int)} | own  # tags lie elsewhere
        text = importlib.import_module("yaml").safe_dump(fields)  # MLflow needs it too
        (folder / self._own.META_DATA_FILE_NAME).write_text(text)


class _Runs(_Layered):
    MODULE = "mlflow.store.tracking.file_store"

    def _bring(self, given: dict[str, Any]) -> None:
        if not (wanted := given.get("experiment_id")):
            real = given.get("name") and self._real.get_experiment_by_name(given["name"])
        else:
            real = not self._attempt(self._own.get_experiment, wanted) and self._real.get_experiment(wanted)
        if real and not self._attempt(self._own.get_experiment, real.experiment_id):
            artifacts = f"{self._own.artifact_root_uri}/{real.experiment_id}"
            self._lay_down(real, [real.experiment_id], artifact_location=artifacts, lifecycle_stage="active")


class _Models(_Layered):
    MODULE = "mlflow.store.model_registry.file_store"

    def _bring(self, given: dict[str, Any]) -> None:
        own, name = self._own, given.get("name")
        if not (name and (model := self._attempt(self._real.get_registered_model, name))):
            return
        if not self._attempt(own.get_registered_model, name):
            tags = [self._files.RegisteredModelTag(*tag) for tag in model.tags.items()]
            own.create_registered_model(name, tags, model.description)
            for version in {*model.aliases.values(), *(each.version for each in model.latest_versions or ())}:
                self._bring_version(name, version)
            for alias, version in model.aliases.items():
                own.set_registered_model_alias(name, alias, version)
        if version := given.get("version"):
            self._bring_version(name, version)

    def _bring_version(self, name: str, version: str | int) -> None:
        own = self._own
        if not self._attempt(own.get_model_version, name, version):
            real = self._real.get_model_version(name, version)
            source = self._real.get_model_version_download_uri(name, version)
            folders = [own.MODELS_FOLDER_NAME, name, f"version-{version}"]
            self._lay_down(real, folders, version=int(version), storage_location=source)
            for tag in real.tags.items():
                own.set_model_version_tag(name, version, self._files.ModelVersionTag(*tag))


def _by_name(method: Function, arguments: tuple[Any, ...], options: dict[str, Any]) -> dict[str, Any]:
    return dict(zip(inspect.signature(method).parameters, arguments, strict=False)) | options


def _identity(entity: Any) -> tuple[str, ...]:
    return tuple(str(getattr(getattr(entity, "info", entity), field, "")) for field in IDENTIFYING)


def _with_local_uploads(repository: Any, sandbox: Sandbox) -> Any:
    """Those of `runs:` and `models:` hand over to another."""
    address = urllib.parse.urlparse(repository.artifact_uri)
    if address.scheme in ("", "file", "runs", "models"):
        return repository
    folder = sandbox.aside / "artifacts" / (address.hostname or "") / address.path.strip("/")
    local = sys.modules["mlflow.store.artifact.local_artifact_repo"].LocalArtifactRepository(str(folder))

    def read(real: Function, own: Function, /, *arguments: Any, **options: Any) -> Any:
        path = next(iter(arguments), options.get("path") or options.get("artifact_path"))
        return (own if (folder / (path or "")).exists() else real)(*arguments, **options)

    for name in "log_artifact", "log_artifacts", "delete_artifacts":
        setattr(repository, name, getattr(local, name))
    for name in "list_artifacts", "download_artifacts":
        setattr(repository, name, functools.partial(read, getattr(repository, name), getattr(local, name)))
    return repository
