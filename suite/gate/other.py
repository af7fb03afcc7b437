"""The other version of a case: the code at a git ref, another Paddle build, or both."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from suite import git
from suite.baseline import Absence
from suite.case import Case, Tree
from suite.config import tree
from suite.config.composer import Composer
from suite.config.overrides import key_of
from suite.errors import UsageError


class Others:
    def __init__(self, home: Composer, config_dir: str | None, scratch: Path) -> None:
        self._home, self._config_dir, self._scratch = home, config_dir, scratch
        self._composers: dict[str, Composer] = {}

    def case(self, case: Case) -> Case | Absence:
        """The same overrides in the other version, or why there is no such case."""
        other = case
        if case.against:
            composer = self._composer(git.require_commit(Path(case.tree.workdir), case.against))
            try:
                other, _ = composer.case([each for each in case.overrides if key_of(each) != "against"])
            except UsageError as error:
                return Absence.in_other(error)
        # An injected fault stands for a change in this version, so the other goes without.
        python = case.against_python or case.python
        return replace(other, fault=None, python=python, verify=replace(other.verify, resume=False), timing=case.timing)

    def _composer(self, commit: str) -> Composer:
        if commit not in self._composers:
            checkout = check_out(self._home.tree, commit, self._scratch / commit[:12])
            self._composers[commit] = Composer(checkout, self._config_dir, self._home.tree)
        return self._composers[commit]


def check_out(home: Tree, commit: str, root: Path) -> Tree:
    git.export(Path(home.root), commit, root)
    git.link_ignored(Path(home.root), root)
    workdir = root / Path(home.workdir).relative_to(home.root)
    workdir.mkdir(parents=True, exist_ok=True)
    return replace(tree.describe(workdir, root, commit, dirty=False), home=home.root)
