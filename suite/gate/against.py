"""The commit that `against=` names: checked out, with the cases of its own matrix."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from pathlib import Path

from suite import checkout, git
from suite.baseline import Absence
from suite.case import Case, fingerprint
from suite.config import tree
from suite.config.composer import Composer, NoSuchOptionError
from suite.config.overrides import key_of, value_of
from suite.errors import UsageError
from suite.gate.pairing import Traits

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

    def traits(self) -> Traits:
        case, typed = self.case, frozenset(each for each in self.overrides if key_of(each) not in ABOUT_THE_COMPARISON)
        if case is None:
            model, strategy, size = (value_of(self.overrides, key) for key in IN_TITLE)
            strategy = strategy or "data_parallel"
            size = size or ("1" if strategy == "single" else "2")
            return Traits((value_of(self.overrides, "model.file") or model or "mnist_cnn", strategy, size), None, typed)
        settings = case.numerics() | self.renamed
        model = settings.get("model.file", settings["model.name"])
        return Traits((str(model), case.strategy.name, str(case.world_size)), fingerprint(settings), typed)


def cannot_run(cause: object) -> Absence:
    return Absence(f"the other version cannot run this case: {cause}")


class Base:
    def __init__(self, ours: Composer, config_dir: str | None, commit: str, root: Path) -> None:
        home = self._home = ours.tree
        self._ours, self._root = ours, root
        self._gaps = checkout.export(Path(home.root), commit, root)
        checkout.link_ignored(Path(home.root), root)
        workdir = root / Path(home.workdir).relative_to(home.root)
        workdir.mkdir(parents=True, exist_ok=True)
        described = replace(tree.describe(workdir, root, commit, dirty=False), home=home.root)
        self._composer = Composer(described, config_dir, home)
        self._renames = git.renames(Path(home.root), commit)
        configs = [(Path(old), Path(new)) for old, new in self._renames.items() if old.endswith(".yaml")]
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
            case, _ = self._composer.case(typed)
        except UsageError as error:
            new = isinstance(error, NoSuchOptionError) and error.group in from_us & set(IN_TITLE) and not self._gaps
            return Other(None, Absence.in_other(error) if new else cannot_run(error), overrides=typed)
        case, absence = self._with_its_own_files(case), None
        file = case.model.options.get("file")
        if self._gaps and not case.built_in:
            absence = cannot_run(self._gaps[0])
        elif file and not (self._root / file).is_file():
            lacking = f"{file} does not exist"
            absence = Absence.in_other(lacking) if "model.file" in from_us else cannot_run(lacking)
        names = {
            "model.file": self._renames.get(str(file)),
            "model.name": self._options.get(("model", case.model.name)),
        }
        return Other(case, absence, {key: name for key, name in names.items() if name}, typed)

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
