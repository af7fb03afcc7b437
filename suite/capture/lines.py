"""Where in the code a layer is defined, constructed and called."""

from __future__ import annotations

import contextlib
import inspect
import linecache
import re
import sys
import sysconfig
from pathlib import Path
from types import FrameType

import paddle

from suite.schema.case import Tree
from suite.trace.activations import LIBRARY, PADDLE, USER, Line

LONGEST_SOURCE = 2**20
MACHINERY = Path(__file__).resolve().parents[1], Path(sysconfig.get_path("stdlib")).resolve()
PADDLE_HOME = Path(paddle.__file__).resolve().parent
CALLING_MACHINERY = "paddle/nn/layer/layers.py"


class Lines:
    def __init__(self, tree: Tree) -> None:
        self._root, self._models = Path(tree.root).resolve(), Path(tree.models).resolve()
        self._files: dict[str, tuple[int, str] | None] = {}
        self._classes: dict[type, Line | None] = {}

    def caller(self, skip: object = None) -> Line | None:
        """The nearest frame of the user's, else of a library's, else of Paddle's. Methods of `skip` are passed over."""
        frame: FrameType | None = sys._getframe()
        lines = []
        while frame := frame and frame.f_back:
            own = skip is not None and frame.f_code.co_name == "__init__" and frame.f_locals.get("self") is skip
            line = self._line(frame.f_code.co_filename, frame.f_lineno)
            if line and not own and line.file != CALLING_MACHINERY:
                lines.append(line)
        return min(lines, key=lambda line: line.owner, default=None)

    def definition(self, kind: type) -> Line | None:
        """Of its `forward`. Python keeps no line for a class, and a script's classes belong to no module on disk."""
        if kind not in self._classes:
            methods = (vars(base).get(name) for base in kind.__mro__ for name in ("forward", "__init__"))
            codes = (getattr(inspect.unwrap(method), "__code__", None) for method in methods if method)
            lines = (self._line(code.co_filename, code.co_firstlineno) for code in codes if code)
            self._classes[kind] = next(filter(None, lines), None)
        return self._classes[kind]

    def sources(self, lines: list[Line | None]) -> dict[str, str]:
        wanted = {line.file for line in lines if line}
        paths = {known[1]: path for path, known in self._files.items() if known and known[1] in wanted}
        texts = {name: "".join(linecache.getlines(path)) for name, path in paths.items()}
        return {name: text for name, text in texts.items() if len(text) <= LONGEST_SOURCE}

    def _line(self, path: str, number: int) -> Line | None:
        if path not in self._files:
            self._files[path] = self._describe(Path(path).absolute()) if Path(path).is_file() else None
        known = self._files[path]
        return Line(*known, number) if known else None

    def _describe(self, given: Path) -> tuple[int, str] | None:
        """Whose the file is, and a name for it that is the same on every machine."""
        path = given.resolve()
        if path.is_relative_to(PADDLE_HOME):
            return PADDLE, str(path.relative_to(PADDLE_HOME.parent))
        if path.is_relative_to(self._models):
            return USER, str(path.relative_to(self._models.parent))
        if path.is_relative_to(MACHINERY[0]):
            return None
        if installed := re.search(r".*/(?:site|dist)-packages/(.*)", str(path)):
            return LIBRARY, installed[1]
        if path.is_relative_to(MACHINERY[1]):
            return None
        for spelling in path, given.parent.resolve() / given.name:  # in a sandbox, a file may be a link to the real one
            with contextlib.suppress(ValueError):
                return USER, str(spelling.relative_to(self._root))
        return USER, str(path)
