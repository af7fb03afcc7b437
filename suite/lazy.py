"""Putting off the modules that a library imports as it starts, and that few runs use."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any


class _Loader:
    """The standard library's lazy loader runs a module at any attribute, and `inspect` asks each for its `__file__`."""

    def __init__(self, real: Any) -> None:
        self._real = real

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        def run_and_get(name: str) -> Any:
            if vars(module).pop("__getattr__", None):
                self._real.exec_module(module)
            return getattr(module, name)

        assert module.__spec__
        module.__spec__.loader = module.__loader__ = self._real
        vars(module)["__getattr__"] = run_and_get


@contextlib.contextmanager
def finding(finder: Any) -> Iterator[None]:
    """Ask this finder before all others."""
    sys.meta_path = [finder, *sys.meta_path]  # a new list, since another thread may be going through the old one
    try:
        yield
    finally:
        sys.meta_path = [each for each in sys.meta_path if each is not finder]


def put_off(*modules: str) -> contextlib.AbstractContextManager[None]:
    """Each that this block imports runs only when one of its names is first read. Importing a part reads none."""

    class Finder:
        def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
            spec = PathFinder.find_spec(name, path) if name in modules else None
            if not (spec and spec.loader):
                return None
            spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
            return spec

    return finding(Finder())
