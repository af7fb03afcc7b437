"""Finding a user's file, and running it as Python would."""

from __future__ import annotations

import sys
import types
from collections.abc import Sequence
from pathlib import Path

from suite.errors import UsageError, suggestion
from suite.schema.case import Case


def locate(case: Case, file: str) -> Path:
    """In the case's own version of the repository."""
    path = Path(case.tree.root, file)
    if not path.is_file():
        near = [each.name for each in path.parent.glob("*.py")]
        raise UsageError(f"model.file={file} is not a file.{suggestion(path.name, near)}")
    return path


def run_as_main(path: Path, arguments: Sequence[str] = ()) -> None:
    """Unlike `runpy`, this leaves the module in place, for the classes that outlive the file's last line."""
    module = types.ModuleType("__main__")
    module.__file__ = str(path)
    sys.modules["__suite_main__"], sys.modules["__main__"] = sys.modules["__main__"], module
    sys.argv = [str(path), *arguments]
    sys.path.insert(0, str(path.parent))
    exec(compile(path.read_bytes(), str(path), "exec", dont_inherit=True), vars(module))
