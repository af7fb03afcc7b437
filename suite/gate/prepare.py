"""From composed cases to jobs. Everything that exits 2 happens here, before any training."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field, replace
from pathlib import Path

from suite.config.composer import Composer
from suite.config.overrides import key_of
from suite.errors import UsageError
from suite.gate import against, writes
from suite.gate.against import IN_TITLE, Other, cannot_run
from suite.gate.choice import Sources
from suite.gate.job import Job
from suite.gate.version import Version, inspect
from suite.runtime.launch.servers import Servers
from suite.runtime.sandbox.keeper import Sandboxes
from suite.schema.baseline import Absence
from suite.schema.case import Case
from suite.schema.results import CaseFolder
from suite.store import baseline_files


@dataclass(frozen=True)
class Request:
    """What a command asks for."""

    composer: Composer
    cases: list[tuple[Case, str]]
    """Each with its resolved config."""
    missing: str = "ignore"
    config_dir: str | None = None
    asked: list[str] = field(default_factory=list)
    """The command's own overrides, from which the other version makes its cases."""
    others: dict[int, Case] = field(default_factory=dict)
    """Cases to compare with, by position, where the caller supplies them and no `against` does."""
    baselines: bool = True
    """False to leave promoted runs out of it, as the self-test must."""


def other_cases(request: Request, servers: Servers, scratch: Path) -> against.Others:
    """This also starts every server that will be needed, so that each imports Paddle while the others do."""
    cases = [case for case, _ in request.cases]
    for case in cases:
        servers.nodes(case)
    found = against.find(cases, request.asked, request.composer, request.config_dir, scratch)
    found = replace(found, paired={number: Other(case) for number, case in request.others.items()} | found.paired)
    for number, theirs in found.paired.items():
        if theirs.case:
            servers.nodes(against.to_launch(theirs.case, cases[number]))
    return found


def jobs(request: Request, others: against.Others, servers: Servers, sweep: Path) -> list[Job]:
    cases = [case for case, _ in request.cases]
    index = functools.cache(lambda folder: baseline_files.index(Path(folder)) if folder else [])
    everywhere = set.intersection(*(set(case.overrides) for case in cases))
    flags = ["--config-dir", request.config_dir] if request.config_dir else []
    prepared = []
    # Nothing writes to the working tree before the first job, so one snapshot serves every inspection.
    with writes.kept_apart(min(cases, key=lambda case: case.built_in)) as sandboxes:
        for number, (case, config) in enumerate(request.cases):
            entries, paired = index(case.baseline.dir), others.paired.get(number)
            ours = inspect(case, servers, None if case.built_in else sandboxes)
            theirs = _inspect_other(paired, case, servers, None if case.built_in else sandboxes) if paired else None
            sources = Sources(ours, theirs, entries, request.baselines, paired.case if paired else None)
            own = [each for each in case.overrides if each not in everywhere and key_of(each) not in IN_TITLE]
            folder, missing = CaseFolder.of(sweep, number), case.baseline.missing or request.missing
            # A row alone would be laid over both versions, so one that was edited shows only in its matrix.
            typed = ["-m", *request.asked] if paired and _was_edited(paired, case) else case.overrides
            prepared.append(Job(sources, config, folder, missing, " ".join(own), [*flags, *typed], len(cases)))
    return prepared


def _was_edited(theirs: Other, ours: Case) -> bool:
    mine = Other(ours, overrides=ours.overrides).traits().overrides
    return bool(theirs.overrides) and not theirs.renamed and theirs.traits().overrides != mine


def _inspect_other(
    theirs: Other, ours: Case, servers: Servers, sandboxes: Sandboxes | None
) -> Version | Absence | None:
    if theirs.absence or not theirs.case:
        return theirs.absence
    case = against.to_launch(theirs.case, ours)
    _ = servers.local(case).build  # an interpreter without Paddle is bad input
    try:
        version = inspect(case, servers, sandboxes)
    except UsageError as error:
        return cannot_run(error)
    return replace(version, settings=version.settings | theirs.renamed)
