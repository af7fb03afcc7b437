"""From composed cases to jobs. Everything that exits 2 happens here, before any training."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field
from pathlib import Path

from suite.baseline import Absence
from suite.baselines import files
from suite.case import Case
from suite.config.composer import Composer
from suite.config.overrides import key_of
from suite.errors import UsageError
from suite.gate.choice import Sources
from suite.gate.job import Job
from suite.gate.other import Others
from suite.gate.version import Version, inspect
from suite.results import CaseFolder
from suite.runtime.launch.servers import Servers

IN_TITLE = {"model", "strategy", "world_size"}


@dataclass(frozen=True)
class Request:
    """What a command asks for."""

    composer: Composer
    cases: list[tuple[Case, str]]
    """Each with its resolved config."""
    missing: str = "ignore"
    config_dir: str | None = None
    others: dict[int, Case] = field(default_factory=dict)
    """Cases to compare with, by position, where the caller supplies them and no `against` does."""
    baselines: bool = True
    """False to leave promoted runs out of it, as the self-test must."""


def other_cases(request: Request, scratch: Path) -> list[Case | Absence | None]:
    others = Others(request.composer, request.config_dir, scratch)
    return [
        others.case(case) if case.against or case.against_python else request.others.get(number)
        for number, (case, _) in enumerate(request.cases)
    ]


def jobs(request: Request, others: list[Case | Absence | None], servers: Servers, sweep: Path) -> list[Job]:
    index = functools.cache(lambda folder: files.index(Path(folder)) if folder else [])
    everywhere = set.intersection(*(set(case.overrides) for case, _ in request.cases))
    flags = ["--config-dir", request.config_dir] if request.config_dir else []
    prepared = []
    for number, ((case, config), other) in enumerate(zip(request.cases, others, strict=True)):
        entries = index(case.baseline.dir)
        ours = inspect(case, servers)
        theirs = _inspect_other(other, servers) if isinstance(other, Case) else other
        sources = Sources(ours, theirs, entries, request.baselines)
        variant = " ".join(each for each in case.overrides if each not in everywhere and key_of(each) not in IN_TITLE)
        folder, missing = CaseFolder.of(sweep, number), case.baseline.missing or request.missing
        prepared.append(Job(sources, config, folder, missing, variant, flags, len(others)))
    return prepared


def _inspect_other(case: Case, servers: Servers) -> Version | Absence:
    _ = servers.local(case).build  # an interpreter without Paddle is bad input, not a new case
    try:
        return inspect(case, servers)
    except UsageError as error:
        return Absence.in_other(error)
