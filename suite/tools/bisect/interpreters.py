"""Interpreters as candidates, each with its own Paddle build. The code is the working tree's throughout."""

from __future__ import annotations

import shutil
from collections.abc import Callable
from pathlib import Path

from suite.errors import UsageError
from suite.tools.bisect.probe import Bisection, Mark


class Interpreters:
    noun = "interpreter"

    def __init__(self, pythons: list[str], arguments: list[str], workdir: Path) -> None:
        """`pythons` run from good to bad."""
        if len(set(pythons)) != len(pythons) or len(pythons) < 2:
            raise UsageError("python= must list at least two interpreters, each once, from good to bad.")
        for python in pythons:  # or a slip of the finger would pass for a build that cannot be judged
            if not shutil.which(Path(python).expanduser() if python.startswith("~/") else python):
                raise UsageError(f"python={python} is not an interpreter that can be run.")
        self._pythons, self._arguments, self._workdir = pythons, arguments, workdir
        self.good, self.bad = pythons[0], pythons[-1]

    def label(self, candidate: str) -> str:
        return candidate

    def site(self, candidate: str) -> Bisection:
        return Bisection(self._workdir, [*self._arguments, f"python={candidate}", f"against_python={self.good}"])

    def search(self, mark: Callable[[str], Mark]) -> list[str]:
        suspects, skipped = self._pythons[1:], set()
        while untried := [each for each in suspects[:-1] if each not in skipped]:
            middle = untried[len(untried) // 2]
            answer, after = mark(middle), suspects.index(middle) + 1
            if answer == "skip":
                skipped.add(middle)
            else:
                suspects = suspects[:after] if answer == "bad" else suspects[after:]
        return suspects
