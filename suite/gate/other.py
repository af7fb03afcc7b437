"""The other version of each case: the code at a git ref, another Paddle build, or both."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from pathlib import Path

from suite import git
from suite.baseline import Absence
from suite.baselines import files
from suite.case import Case
from suite.config.composer import Composer
from suite.config.overrides import key_of
from suite.gate.against import IN_TITLE, Base, Other
from suite.gate.pairing import pair

NEW = Other(None, Absence("the case is new: the other version's matrix does not have it", new=True))


@dataclass(frozen=True)
class Others:
    paired: dict[int, Other] = field(default_factory=dict)
    """By the position of our case."""
    lost: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


def find(cases: list[Case], asked: list[str], composer: Composer, config_dir: str | None, scratch: Path) -> Others:
    """`asked` are the command's own overrides."""
    rows = {number: Other(case, overrides=case.overrides).traits() for number, case in enumerate(cases)}
    paired = {number: Other(case) for number, case in enumerate(cases) if case.against_python and not case.against}
    workdir = Path(composer.tree.workdir)
    refs = {ref: git.require_commit(workdir, ref) for ref in dict.fromkeys(c.against for c in cases) if ref}
    lost: list[Other] = []
    for commit in dict.fromkeys(refs.values()):
        theirs = Base(composer, config_dir, commit, scratch / commit[:12]).cases(asked)
        their_rows = [other.traits() for other in theirs]
        # A sweep over refs or interpreters holds each case several times, and each meets the same case of theirs.
        for comparison in {(c.against, c.against_python) for c in cases if c.against and refs[c.against] == commit}:
            group = {n: rows[n] for n, case in enumerate(cases) if (case.against, case.against_python) == comparison}
            pairs = pair(group, their_rows)
            paired |= {number: theirs[pairs[number]] if number in pairs else NEW for number in group}
        kept = set(pair(dict(enumerate(dict.fromkeys(rows.values()))), their_rows).values())
        lost += [other for n, other in enumerate(theirs) if n not in kept and not (other.absence and other.absence.new)]
    titles = [_title(other, asked) for other in lost]
    problems = [
        f"This change loses {title}, whose baseline file is still there. Restore the case, or delete {path}."
        for other, title in zip(lost, titles, strict=True)
        for path in _baseline_files(other, cases)
    ]
    return Others(paired, list(dict.fromkeys(titles)), problems)


def to_launch(other: Case, ours: Case) -> Case:
    """An injected fault stands for a change in this version, so the other goes without."""
    python, verify = ours.against_python or ours.python, replace(other.verify, resume=False)
    return replace(other, fault=None, python=python, verify=verify, launcher=ours.launcher, timing=ours.timing)


def _title(other: Other, asked: list[str]) -> str:
    if other.case is None:
        return " ".join(each for each in other.overrides if each not in asked)
    own = [each for each in other.overrides if each not in asked and key_of(each) not in IN_TITLE]
    return " ".join([other.case.title, *own])


def _baseline_files(lost: Other, cases: list[Case]) -> list[Path]:
    """Those that served the lost case, and serve none of ours."""

    def serves(entry: files.Entry, case: Case) -> bool:
        # The device and the data are known only once a case is inspected.
        settled = {"device": case.device} if case.device == "auto" else {}
        return {
            key: value for key, value in entry.settings.items() if key != "data.digest"
        } | settled == case.numerics()

    if lost.case is None or not lost.case.baseline.dir:
        return []
    theirs = [entry for entry in files.index(Path(lost.case.baseline.dir)) if serves(entry, lost.case)]
    return [entry.path for entry in theirs if not any(serves(entry, case) for case in cases)]
