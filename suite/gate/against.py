"""The other version of each case: the code at a git ref with the cases of its own matrix, another Paddle, or both."""

from __future__ import annotations

import os
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from pathlib import Path

from suite.config import tree
from suite.config.composer import Composer, NoSuchOptionError
from suite.config.overrides import key_of, value_of
from suite.errors import UsageError
from suite.gate import command
from suite.redaction import concealed
from suite.schema.case import Case, Tree, fingerprint
from suite.schema.record import Absence
from suite.store import baseline_files
from suite.vcs import checkout, git


@dataclass(frozen=True)
class Identity:
    """A case of either version, under today's names for its files."""

    title: tuple[str, str, str]
    """The model or a script's path, the strategy, and the world size."""
    settings: str | None
    """A fingerprint, or None if the case could not be composed."""
    overrides: frozenset[str]


LIKENESS: list[Callable[[Identity], Hashable]] = [
    lambda row: row,
    lambda row: (row.title, row.settings),
    lambda row: row.overrides,  # the same row, whose meaning a config file changed
    lambda row: row.title,
]


def pair(ours: dict[int, Identity], theirs: list[Identity]) -> dict[int, int]:
    """Our positions to theirs: the most alike first, and then in order."""
    pairs: dict[int, int] = {}
    for likeness in LIKENESS:
        free: dict[Hashable, list[int]] = {}
        for number in sorted(set(range(len(theirs))) - set(pairs.values())):
            free.setdefault(likeness(theirs[number]), []).append(number)
        for number, row in ours.items():
            if number not in pairs and (alike := free.get(likeness(row))):
                pairs[number] = alike.pop(0)
    return pairs


ABOUT_THE_COMPARISON = "against", "against_python"
IN_TITLE = "model", "strategy", "world_size"


@dataclass(frozen=True)
class Other:
    """A case of the other version."""

    case: Case | None
    """As that version composed it, if it could."""
    absence: Absence | None = None
    """Why it cannot be run."""
    renamed: dict[str, str] = field(default_factory=dict)
    """The settings that name a file which git shows as renamed, with today's names."""
    overrides: list[str] = field(default_factory=list)

    def identity(self) -> Identity:
        case = self.case
        typed = frozenset(concealed([each for each in self.overrides if key_of(each) not in ABOUT_THE_COMPARISON]))
        if case is None:
            model, strategy, size = (value_of(self.overrides, key) for key in IN_TITLE)
            strategy = strategy or "data_parallel"
            size = size or ("1" if strategy == "single" else "2")
            return Identity(
                (value_of(self.overrides, "model.file") or model or "mnist_cnn", strategy, size), None, typed
            )
        settings = case.numerics() | self.renamed
        model = settings.get("model.file", settings["model.name"])
        return Identity((str(model), case.strategy.name, str(case.world_size)), fingerprint(settings), typed)


def cannot_run(cause: object) -> Absence:
    return Absence(f"the other version cannot run this case: {cause}")


def exported(home: Tree, commit: str, root: Path) -> tuple[Tree, list[str]]:
    """That commit of the working tree's repository, written to `root`, and what could not be."""
    gaps = checkout.export(Path(home.root), commit, root)
    checkout.link_ignored(Path(home.root), root)
    workdir = home.workdir_in(root)
    workdir.mkdir(parents=True, exist_ok=True)
    return replace(tree.describe(workdir, root, commit, dirty=False), home=home.root), gaps


class Base:
    def __init__(self, ours: Composer, config_dir: str | None, commit: str, root: Path) -> None:
        home = self._home = ours.tree
        self._ours, self._root = ours, root
        described, self._gaps = exported(home, commit, root)
        self._composer = Composer(described, config_dir, home)
        self._renames = git.renames(Path(home.root), commit)
        configs = [(Path(old), Path(new)) for old, new in self._renames.items() if old.endswith((".yaml", ".yml"))]
        self._options = {(old.parent.name, old.stem): new.stem for old, new in configs}
        """Today's name for each renamed option, by its group and its old name."""

    def cases(self, asked: list[str]) -> list[Other]:
        """What the command's overrides give in that commit."""
        matrices = value_of(asked, "matrix")
        rest = [each for each in asked if key_of(each) not in ("matrix", *ABOUT_THE_COMPARISON)]
        sweeps = [[f"matrix={name}", *rest] for name in matrices.split(",")] if matrices else [rest]
        return list({frozenset(other.overrides): other for each in sweeps for other in self._sweep(each)}.values())

    def _sweep(self, asked: list[str]) -> list[Other]:
        try:
            rows = self._composer.sweep(self._as_it_was(asked), multirun=True)
        except NoSuchOptionError:  # the matrix is new, so the commit is given our rows
            return [self._case(self._as_it_was(row), row) for row in self._ours.sweep(asked, multirun=True)]
        except UsageError as error:
            return [Other(None, cannot_run(error), overrides=row) for row in self._ours.sweep(asked, multirun=True)]
        return [self._case(self._as_it_was(row), asked) for row in rows]

    def _as_it_was(self, typed: list[str]) -> list[str]:
        lacking = {
            f"{group}={new}": f"{group}={old}"
            for (group, old), new in self._options.items()
            if new not in self._composer.options(group)
        }
        return [lacking.get(each, each) for each in typed if key_of(each) not in ABOUT_THE_COMPARISON]

    def _case(self, typed: list[str], asked: list[str]) -> Other:
        """A model, strategy or script that the commit lacks is new, unless its own matrix names it."""
        from_us = set(map(key_of, asked))
        try:
            case, _ = command.composed(self._composer, typed)
        except UsageError as error:
            new = isinstance(error, NoSuchOptionError) and error.group in from_us & set(IN_TITLE)
            new = (new or self._lacks_a_file_of(value_of(asked, "model.command") or "")) and not self._gaps
            return Other(None, Absence.in_other(error) if new else cannot_run(error), overrides=typed)
        case, absence = self._with_its_own_files(case), None
        file = case.model.options.get("file")
        if self._gaps and not case.built_in:
            absence = cannot_run(self._gaps[0])
        elif file and not (self._root / file).is_file() and not command.prepared(case, file):
            lacking = f"{file} does not exist"
            absence = Absence.in_other(lacking) if from_us & {"model.file", "model.command"} else cannot_run(lacking)
        names = {
            "model.file": self._renames.get(str(file)),
            "model.name": self._options.get(("model", case.model.name)),
        }
        return Other(case, absence, {key: name for key, name in names.items() if name}, typed)

    def _lacks_a_file_of(self, line: str) -> bool:
        ours, theirs = Path(self._home.workdir), Path(self._composer.tree.workdir)
        return any(os.path.isfile(ours / word) and not (theirs / word).exists() for word in line.split())  # noqa: PTH113

    def _with_its_own_files(self, case: Case) -> Case:
        """The script under the name that it had, and the data that the commit holds."""
        file = case.model.options.get("file")
        old = next((old for old, new in self._renames.items() if new == file), None)
        if old and not (self._root / str(file)).exists():
            case = replace(case, model=replace(case.model, options=case.model.options | {"file": old}))
        if case.data.root:
            (root,) = git.relocated([case.data.root], Path(self._home.root), self._root)
            case = replace(case, data=replace(case.data, root=root))
        return case


NEW = Other(None, Absence("the case is new: the other version's matrix does not have it", new=True))


@dataclass(frozen=True)
class Others:
    paired: dict[int, Other] = field(default_factory=dict)
    """By the position of our case."""
    lost: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


def find(cases: list[Case], asked: list[str], composer: Composer, config_dir: str | None, scratch: Path) -> Others:
    """`asked` are the command's own overrides."""
    rows = {number: Other(case, overrides=case.overrides).identity() for number, case in enumerate(cases)}
    paired = {number: Other(case) for number, case in enumerate(cases) if case.against_python and not case.against}
    workdir = Path(composer.tree.workdir)
    refs = {ref: git.require_commit(workdir, ref) for ref in dict.fromkeys(c.against for c in cases) if ref}
    lost: list[Other] = []
    for commit in dict.fromkeys(refs.values()):
        theirs = Base(composer, config_dir, commit, scratch / commit[:12]).cases(asked)
        their_rows = [other.identity() for other in theirs]
        # A sweep over refs or interpreters holds each case several times, and each meets the same case of theirs.
        for comparison in {(c.against, c.against_python) for c in cases if c.against and refs[c.against] == commit}:
            group = {n: rows[n] for n, case in enumerate(cases) if (case.against, case.against_python) == comparison}
            pairs = pair(group, their_rows)
            paired |= {number: theirs[pairs[number]] if number in pairs else NEW for number in group}
        kept = set(pair(dict(enumerate(dict.fromkeys(rows.values()))), their_rows).values())
        lost += [other for n, other in enumerate(theirs) if n not in kept and not (other.absence and other.absence.new)]
    titles = [concealed(_title(other, asked)) for other in lost]
    problems = [
        f"This change loses {title}, whose baseline file is still there. Restore the case, or delete {path}."
        for other, title in zip(lost, titles, strict=True)
        for path in _baseline_files(other, cases)
    ]
    return Others(paired, list(dict.fromkeys(titles)), problems)


def to_launch(other: Case, ours: Case) -> Case:
    """An injected fault stands for a change in this version, so the other goes without."""
    python = ours.against_python or (other if other.started else ours).python  # a command names its own
    verify = replace(other.verify, resume=False)
    return replace(other, fault=None, python=python, verify=verify, launcher=ours.launcher, timing=ours.timing)


def _title(other: Other, asked: list[str]) -> str:
    if other.case is None:
        return " ".join(each for each in other.overrides if each not in asked)
    own = [each for each in other.overrides if each not in asked and key_of(each) not in IN_TITLE]
    return " ".join([other.case.title, *own])


def _baseline_files(lost: Other, cases: list[Case]) -> list[Path]:
    """Those that served the lost case, and serve none of ours."""

    def serves(entry: baseline_files.Entry, case: Case) -> bool:
        # The device and the data are known only once a case is inspected.
        settled = {"device": case.device} if case.device == "auto" else {}
        return {
            key: value for key, value in entry.settings.items() if key != "data.digest"
        } | settled == case.numerics()

    if lost.case is None or not lost.case.baseline.dir:
        return []
    theirs = [entry for entry in baseline_files.index(Path(lost.case.baseline.dir)) if serves(entry, lost.case)]
    return [entry.path for entry in theirs if not any(serves(entry, case) for case in cases)]
