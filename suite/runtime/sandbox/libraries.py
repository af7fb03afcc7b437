"""Libraries that reach files or servers without Python's calls. Each is patched once the script has imported it."""

from __future__ import annotations

import functools
import os
import re
import sys
import urllib.parse
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from suite.patches import Function, Patches
from suite.runtime.sandbox.calls import Diversion, PathArgument
from suite.runtime.sandbox.files import Use

Patch = Callable[[ModuleType], None]
Calls = dict[str, list[tuple[Use, int, str]]]
"""By function: what is done with each path, and its position and keyword."""
READ, CHANGE, OVERWRITE = Use.READ, Use.CHANGE, Use.OVERWRITE
NATIVE: dict[str, Calls] = {
    "paddle.base.core": {
        "save_dense_tensor save_lod_tensor save_selected_rows serialize_pir_program": [(OVERWRITE, 1, "file_path")],
        "save_func save_combine_func": [(OVERWRITE, 2, "file_path")],
        "load_dense_tensor load_lod_tensor load_selected_rows": [(READ, 1, "file_path")],
        "load_func load_combine_func deserialize_pir_program": [(READ, 0, "file_path")],
        "AnalysisConfig.__init__ AnalysisConfig.set_model": [(READ, 1, ""), (READ, 2, "")],
    },
    "safetensors": {"serialize_file": [(OVERWRITE, 1, "filename")], "safe_open": [(READ, 0, "filename")]},
    "cv2": {"imwrite": [(OVERWRITE, 0, "filename")], "imread": [(READ, 0, "filename")]},
    "pyarrow": {"memory_map": [(READ, 0, "path")]},
}
OPERATORS = {"save": OVERWRITE, "save_combine": OVERWRITE, "load": READ, "load_combine": READ}
"""Of the old IR, whose `file_path` is an attribute."""


def patches(diversion: Diversion) -> dict[str, Patch]:
    """By module."""
    found: dict[str, Patch] = {name: functools.partial(_native, diversion, calls) for name, calls in NATIVE.items()}
    for name, patch in {
        "paddle.base.framework": _operators,
        "paddle.base.dygraph.tracer": _operators,
        "sqlite3": _sqlite,
        "h5py": _hdf5,
    }.items():
        found[name] = functools.partial(patch, diversion)
    return found


def when_imported(patches: dict[str, Patch]) -> None:
    class Finder:
        def find_spec(self, name: str, *where: Any) -> ModuleSpec | None:
            others = (each for each in sys.meta_path if each is not self) if name in patches else ()
            spec = next(filter(None, (each.find_spec(name, *where) for each in others)), None)
            if spec and spec.loader:
                spec.loader = _Loader(spec.loader, patches[name])  # type: ignore[assignment]
            return spec

    sys.meta_path = [Finder(), *sys.meta_path]
    for name in patches.keys() & sys.modules.keys():
        patches[name](sys.modules[name])


class _Loader:
    def __init__(self, real: Any, patch: Patch) -> None:
        self._real, self._patch = real, patch

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__
        module.__spec__.loader = module.__loader__ = self._real
        self._real.exec_module(module)
        self._patch(module)


def around(module: ModuleType, names: str, wrapper: Function) -> None:
    """Those of the module's functions and methods that this version has, also where its parts hold them."""
    for name in names.split():
        kind, _, function = name.rpartition(".")
        if hasattr(owner := getattr(module, kind, None) if kind else module, function) and owner:
            original = getattr(owner, function)
            parts = [part for key, part in list(sys.modules.items()) if key.startswith(f"{module.__name__}.")]
            for each in owner, *(part for part in parts if not kind and vars(part).get(function) is original):
                Patches("sandbox").around(each, function)(wrapper)


def _native(diversion: Diversion, calls: Calls, module: ModuleType) -> None:
    for names, given in calls.items():
        paths = [PathArgument(use, True, position, keyword) for use, position, keyword in given]
        around(module, names, lambda call, /, *rest, _paths=paths, **more: diversion.call(call, _paths, *rest, **more))


def _led(diversion: Diversion, path: Any, use: Use) -> Any:
    return diversion.call(lambda led: led, [PathArgument(use)], path)


def _operators(diversion: Diversion, module: ModuleType) -> None:
    def add(original: Function, /, *arguments: Any, **options: Any) -> Any:
        use, attributes = OPERATORS.get(options.get("type", "")), options.get("attrs")
        if use and attributes and "file_path" in attributes and not attributes.get("model_from_memory"):
            options["attrs"] = attributes | {"file_path": _led(diversion, attributes["file_path"], use)}
        return original(*arguments, **options)

    around(module, "Block.append_op" if module.__name__.endswith("framework") else "Tracer.trace_op", add)


def _sqlite(diversion: Diversion, module: ModuleType) -> None:
    def connect(original: Function, /, database: Any, *arguments: Any, **options: Any) -> Any:
        uri = re.fullmatch(r"file:(?://(?:localhost)?)?([^?]*)(.*)", os.fsdecode(database))
        path = urllib.parse.unquote(uri[1]) if uri else os.fsdecode(database)
        if path in ("", ":memory:") or (uri and "mode=memory" in uri[2]):
            return original(database, *arguments, **options)
        use = READ if uri and "mode=ro" in uri[2] else CHANGE
        for log in f"{path}-wal", f"{path}-journal":  # it may hold the latest transactions
            if os.path.exists(log):  # noqa: PTH110
                _led(diversion, log, use)
        if use is CHANGE and os.path.exists(index := f"{path}-shm"):  # noqa: PTH110
            _led(diversion, index, use)
        led = _led(diversion, path, use)
        return original(f"file:{urllib.parse.quote(os.fsencode(led))}{uri[2]}" if uri else led, *arguments, **options)

    around(module, "connect", connect)


def _hdf5(diversion: Diversion, module: ModuleType) -> None:
    def open_file(original: Function, self: Any, /, name: Any, mode: str = "r", *rest: Any, **options: Any) -> Any:
        return original(self, _led(diversion, name, READ if mode == "r" else CHANGE), mode, *rest, **options)

    around(module, "File.__init__", open_file)
