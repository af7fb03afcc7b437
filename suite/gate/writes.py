"""Keeping a job's launches from each other's files, and what the verdict says of those files."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from suite.runtime.launch.scratch import scratch
from suite.runtime.sandbox.keeper import Sandboxes
from suite.schema.case import Case
from suite.schema.verdict import CaseVerdict

MOST_LISTED = 200
BY_FULL_PATH = (
    "by its full path. This system allows no mount namespace, so such a path cannot be diverted: "
    "make it relative, or give it in model.args."
)


@contextlib.contextmanager
def kept_apart(case: Case, *ours: Path) -> Iterator[Sandboxes | None]:
    """`ours` are the folders that the suite itself writes to meanwhile."""
    if case.built_in:
        yield None
        return
    with scratch() as store:
        busy = [Path(case.tree.workdir, "mlruns"), *(folder.resolve() for folder in ours)]
        yield Sandboxes(Path(case.tree.root), store, busy, case.discard_writes)


def reported(verdict: CaseVerdict, case: Case, sandboxes: Sandboxes | None) -> CaseVerdict:
    if sandboxes is None:
        return verdict
    writes, findings, notes, unmet = sandboxes.writes, list(verdict.findings), [], []
    if writes.carried_over:
        notes.append(
            f"It read {_some(writes.carried_over)}, left by an earlier run. To start every run afresh, "
            "delete what it left and set discard_writes=true."
        )
        if findings and findings[0].status == "fail":
            findings[0] = replace(findings[0], message=f"{findings[0].message.rstrip('.')}. {notes.pop()}")
    if writes.leaked:
        unmet.append(f"Another launch read what the verified one wrote: it names {_some(writes.leaked)} {BY_FULL_PATH}")
    reached = unmet if case.discard_writes else notes
    if writes.escaped:
        reached.append(f"A write reached the working tree: the code names {_some(writes.escaped)} {BY_FULL_PATH}")
    if writes.unguarded:
        reached.append("The writes of ranks on other nodes reached the working tree. Put TMPDIR on a shared disk.")
    if unmet and verdict.status == "pass":
        verdict = replace(verdict, status="error", reason=unmet.pop(0))
    return replace(
        verdict,
        findings=findings,
        notes=[*verdict.notes, *notes, *unmet],
        written=sorted(writes.written)[:MOST_LISTED],
        writes_discarded=case.discard_writes,
    )


def _some(names: set[str]) -> str:
    first = sorted(names)[:3]
    return ", ".join(first) + (f" and {len(names) - len(first)} more" if len(names) > len(first) else "")
