"""Keeping a job's launches from each other's files, and what the verdict says of those files."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from suite.runtime.launch.scratch import scratch
from suite.runtime.sandbox.keeper import Sandboxes
from suite.schema.case import Case
from suite.schema.record import Effect, Note, Record


@contextlib.contextmanager
def kept_apart(case: Case, *ours: Path) -> Iterator[Sandboxes | None]:
    """`ours` are the folders that the suite itself writes to meanwhile."""
    if case.built_in:
        yield None
        return
    with scratch() as base:
        busy = [Path(case.tree.workdir, "mlruns"), *(folder.resolve() for folder in ours)]
        yield Sandboxes(Path(case.tree.root), base, busy, case.discard_writes)


def recorded(record: Record, sandboxes: Sandboxes | None) -> Record:
    """With what the launches wrote, and what that means for the checks."""
    if sandboxes is None:
        return record
    writes, notes = sandboxes.writes, []
    if writes.carried_over:
        read = f"It read {_some(writes.carried_over)}, left by an earlier run. To start afresh, delete what that left."
        notes += [Note(Effect.REMARK, read), Note(Effect.REMARK, read, ("completion", "drift"))]
    if writes.withheld:
        notes.append(Note(Effect.REMARK, f"What it sent to {_some(writes.withheld)} was thrown away."))
    if writes.unshared:
        apart = "The ranks on other nodes did not see the files that this node's wrote. Put TMPDIR on a shared disk."
        notes.append(Note(Effect.REMARK, apart))
    return replace(record.with_notes(*notes), written=sorted(writes.written), deleted=sorted(writes.deleted))


def _some(names: set[str]) -> str:
    first = sorted(names)[:3]
    return ", ".join(first) + (f" and {len(names) - len(first)} more" if len(names) > len(first) else "")
