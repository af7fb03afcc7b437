"""From composed cases to jobs. Everything that exits 2 happens here, before any training."""

from __future__ import annotations

import functools
import re
import shlex
from dataclasses import dataclass, field, replace
from pathlib import Path

from suite.checks import policy
from suite.config.composer import Composer
from suite.config.overrides import key_of
from suite.errors import UsageError
from suite.gate import against, writes
from suite.gate.against import IN_TITLE, Other, cannot_run
from suite.gate.choice import Sources
from suite.gate.job import Job
from suite.gate.version import Machine, Version, inspect
from suite.redaction import concealed
from suite.runtime.launch.servers import Servers
from suite.runtime.sandbox.keeper import Sandboxes
from suite.schema.case import Case
from suite.schema.record import Absence
from suite.schema.results import CaseFolder
from suite.store import baseline_files

ABOUT_THE_RUN = re.compile(r"[+~]*(out|baseline\.missing|hydra[^=]*)=")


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
    prepared = []
    # Nothing writes to the working tree before the first job, so one snapshot serves every inspection.
    with writes.kept_apart(min(cases, key=lambda case: case.built_in)) as sandboxes:
        for number, (case, config) in enumerate(request.cases):
            paired, entries = others.paired.get(number), index(case.baseline.dir)
            sources = _sources(
                request, case, paired, entries, Machine(servers, (), None if case.built_in else sandboxes)
            )
            own = [each for each in case.overrides if each not in everywhere and key_of(each) not in IN_TITLE]
            command = _command(request, sources.ours.case, paired)
            prepared.append(
                Job(sources, config, CaseFolder.of(sweep, number), " ".join(concealed(own)), command, len(cases))
            )
    return prepared


def _sources(
    request: Request, case: Case, paired: Other | None, entries: list[baseline_files.Entry], machine: Machine
) -> Sources:
    """Both versions, inspected, with ours under the stricter of their policies."""

    def explicit(case: Case, version: Version | Absence | None) -> Case:
        """With the parts of its policy that the command, or the model's own code, has settled."""
        settled = {"baseline.missing": case.baseline.missing or request.missing}
        if isinstance(version, Version) and version.inspected.setup.reference.mode == "none":
            settled["verify.reference"] = "none"
        return policy.applied(case, settled)

    ours = inspect(case, machine.servers, machine.sandboxes)
    ours = replace(ours, case=explicit(ours.case, ours))
    theirs = _inspect_other(paired, case, machine.servers, machine.sandboxes) if paired else None
    other_case = explicit(paired.case, theirs) if paired and paired.case else None
    typed = tuple(key for key in policy.DEFAULTS if key in map(key_of, request.asked))
    sources = Sources(ours, theirs, other_case, entries, request.baselines, typed)
    if not (held := policy.stricter(ours.case, sources.agreed_policy() or {}, typed)):
        return sources
    stricter = inspect(policy.applied(ours.case, held), machine.servers, machine.sandboxes)
    if stricter.inspected.setup.reference.mode == "none" and stricter.case.verify.reference == "auto":
        # It is the model's own code that asks for none.
        mode = theirs.inspected.setup.reference.mode if isinstance(theirs, Version) else "per_shard"
        stricter = inspect(
            policy.applied(stricter.case, {"verify.reference": mode}), machine.servers, machine.sandboxes
        )
    if isinstance(theirs, Version):
        theirs = replace(theirs, case=replace(theirs.case, timing=stricter.case.timing))
    return replace(sources, ours=stricter, other=theirs, own_limits=policy.of(ours.case, held))


def _command(request: Request, case: Case, paired: Other | None) -> str:
    """One that gives the same exit status, and records no baseline.

    Typed, a row is laid over both versions and outranks a baseline's limits, so some rows show only in their matrix.
    """
    limited = any(key_of(each) in policy.OF_COST for each in case.overrides if each not in request.asked)
    in_matrix = request.asked and (_was_edited(paired, case) if paired else limited)
    typed = [
        each for each in (["-m", *request.asked] if in_matrix else case.overrides) if not ABOUT_THE_RUN.match(each)
    ]
    flags = ["--config-dir", request.config_dir] if request.config_dir else []
    required = ["baseline.missing=error"] if case.baseline.missing == "error" else []
    return shlex.join(["suite", "run", *flags, *concealed(typed), *required])


def _was_edited(theirs: Other, ours: Case) -> bool:
    mine = Other(ours, overrides=ours.overrides).identity().overrides
    return bool(theirs.overrides) and not theirs.renamed and theirs.identity().overrides != mine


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
