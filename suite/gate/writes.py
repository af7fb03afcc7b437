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


def recorded(record: Record, sandboxes: Sandboxes | None) -> Record:
    """With what the launches wrote, and what that means for the checks."""
    if sandboxes is None:
        return record
    writes, notes, unmet = sandboxes.writes, [], []
    if writes.carried_over:
        read = f"It read {_some(writes.carried_over)}, left by an earlier run. To start afresh, delete what that left."
        notes += [Note(Effect.REMARK, read), Note(Effect.REMARK, read, ("completion", "drift"))]
    if writes.leaked:
        unmet.append(f"Another launch read what the verified one wrote: it names {_some(writes.leaked)} {BY_FULL_PATH}")
    reached = []
    if writes.escaped:
        reached.append(f"A write reached the working tree: the code names {_some(writes.escaped)} {BY_FULL_PATH}")
    if writes.unguarded:
        reached.append("The writes of ranks on other nodes reached the working tree. Put TMPDIR on a shared disk.")
    unmet += reached if record.case.discard_writes else []
    notes += [Note(Effect.REMARK, text) for text in reached if text not in unmet]
    stopped = " ".join(filter(None, [record.stopped, *unmet]))
    return replace(record, notes=[*record.notes, *notes], stopped=stopped, written=sorted(writes.written))


def _some(names: set[str]) -> str:
    first = sorted(names)[:3]
    return ", ".join(first) + (f" and {len(names) - len(first)} more" if len(names) > len(first) else "")
