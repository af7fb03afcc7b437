"""Finding a user's file, and running it as Python would."""

from __future__ import annotations

import importlib.util
import sys
import types
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path

from suite.errors import UsageError, suggestion
from suite.schema.case import Case


def locate(case: Case, file: str) -> Path:
    """In the case's own version of the repository."""
    path = Path(case.tree.root, file)
    if not path.is_file():
        near = [each.name for each in path.parent.glob("*.py")]
        named = f"{file}, which model.command starts," if case.started else f"model.file={file}"
        raise UsageError(f"{named} is not a file.{suggestion(path.name, near)}")
    return path


def run_as_main(path: Path, arguments: Sequence[str] = (), spec: ModuleSpec | None = None) -> None:
    """Unlike `runpy`, this leaves the module in place, for the classes that outlive the file's last line."""
    module = types.ModuleType("__main__")
    module.__file__, module.__spec__, module.__package__ = str(path), spec, spec.parent if spec else None
    sys.modules["__suite_main__"], sys.modules["__main__"] = sys.modules["__main__"], module
    sys.argv = [str(path), *arguments]
    if spec is None:
        sys.path.insert(0, str(path.parent))
    exec(compile(path.read_bytes(), str(path), "exec", dont_inherit=True), vars(module))


def run_module(name: str, arguments: Sequence[str]) -> None:
    """As `python -m` does."""
    sys.argv = ["-m", *arguments]
    sys.path.insert(0, str(Path.cwd()))
    spec = importlib.util.find_spec(name)
    if spec and spec.submodule_search_locations is not None:
        spec = importlib.util.find_spec(f"{name}.__main__")
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError(f"No module named {name}")
    run_as_main(Path(spec.origin), arguments, spec)
