"""A script as a case's model."""

from __future__ import annotations

import shlex
from pathlib import Path
from typing import Any, NoReturn

from suite.adapters import files
from suite.adapters.script.observer import Observer
from suite.case import Case
from suite.errors import UnsupportedError
from suite.training.problem import Problem
from suite.training.strategy import Strategy


class Script:
    def __init__(self, file: str, args: str | list[Any] | None = None) -> None:
        self._file = file
        self._arguments = list(map(str, args)) if isinstance(args, list) else shlex.split(str(args or ""))

    def problem(self, case: Case) -> Problem:
        return ScriptProblem(case, files.locate(case, self._file), self._arguments)


class ScriptProblem(Problem):
    def __init__(self, case: Case, path: Path, arguments: list[str]) -> None:
        super().__init__(case)
        self._path, self._arguments = path, arguments

    def strategy(self) -> Strategy:
        return Observer(self, self._path, self._arguments)

    def build(self, *arguments: Any, **options: Any) -> NoReturn:
        raise UnsupportedError("A script keeps its network, data and loss to itself.")

    batch = loss = build
