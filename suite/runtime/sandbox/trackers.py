"""Keeping a script from writing to experiment trackers and model hubs."""

from __future__ import annotations

import functools
import os
from types import ModuleType
from typing import Any

from suite.patches import Function
from suite.runtime.sandbox import mlflow_overlay
from suite.runtime.sandbox.libraries import Patch, around
from suite.runtime.sandbox.sandbox import Sandbox

OFFLINE = {
    "WANDB_MODE": "offline",
    "COMET_MODE": "offline",
    "COMET_START_ONLINE": "0",
    "NEPTUNE_MODE": "offline",
    "CLEARML_OFFLINE_MODE": "1",
    "SWANLAB_MODE": "offline",
}
UPLOADS = {
    "huggingface_hub.hf_api": (
        "HfApi",
        "create_repo create_commit create_branch create_tag preupload_lfs_files upload_file upload_folder "
        "upload_large_folder delete_file delete_files delete_folder delete_branch delete_tag delete_repo move_repo "
        "super_squash_history update_repo_settings update_repo_visibility",
    ),
    "modelscope.hub.api": ("HubApi", "create_model create_repo push_model upload_file upload_folder"),
    "aistudio_sdk.hub": ("Hub", "create_repo upload upload_file upload_folder"),
}
"""These must stay online, for downloads."""


def cut_off(sandbox: Sandbox) -> dict[str, Patch]:
    """Set the variables, and return the patches for what a script can set in its code."""
    os.environ.update({name: value for name, value in OFFLINE.items() if os.environ.get(name) != "disabled"})
    aside = str(sandbox.aside)
    forced: dict[str, tuple[str, dict[str, Any]]] = {
        "wandb": ("init", {"mode": "offline", "dir": aside}),
        "comet_ml": ("start", {"online": False}),
        "neptune": ("Run.__init__", {"mode": "offline"}),
        "swanlab": ("init", {"mode": "offline"}),
        "aim": ("Run.__init__", {"repo": aside}),
    }
    patches: dict[str, Patch] = {name: functools.partial(_force, *how) for name, how in forced.items()}
    return patches | dict.fromkeys(UPLOADS, functools.partial(_drop_uploads, sandbox)) | mlflow_overlay.patches(sandbox)


def _force(name: str, forced: dict[str, Any], module: ModuleType) -> None:
    def call(original: Function, /, *arguments: Any, **options: Any) -> Any:
        return original(*arguments, **(options if options.get("mode") == "disabled" else options | forced))

    around(module, name, call)


class _NotUploaded(str):
    """Of an upload that never happened. Scripts print it, or read its fields."""

    def __getattr__(self, name: str) -> _NotUploaded:
        if name.startswith("_"):
            raise AttributeError(name)
        return self

    def __call__(self) -> _NotUploaded:
        return self


def _drop_uploads(sandbox: Sandbox, module: ModuleType) -> None:
    def drop(original: Function, /, *arguments: Any, **options: Any) -> _NotUploaded:
        sandbox.log("withheld", module.__name__.partition(".")[0])
        return _NotUploaded(options.get("repo_id") or next((each for each in arguments if isinstance(each, str)), ""))

    kind, names = UPLOADS[module.__name__]
    around(module, " ".join(f"{name} {kind}.{name}" for name in names.split()), drop)
