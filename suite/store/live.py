"""A long run's metrics, which reach the store while it goes on. Its job appends them to a file, step by step."""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Callable

from suite.schema import storage
from suite.schema.results import CaseFolder
from suite.store.client import Store

NAMES = re.compile(r"(rank\d+/)?(loss|step_time)")
"""Those that a record holds too, for its first steps."""
LINES_PER_BATCH = 5000


def send(store: Store, folder: CaseFolder, create: Callable[[str, float], str]) -> str | None:
    """Log what has been added since the last call. Return the case's run, which is made from its title and start."""
    if not folder.metrics.exists():
        return None
    note = folder.metrics.with_suffix(".sent")
    with folder.metrics.open("rb") as file:
        if not (heading := file.readline()).endswith(b"\n"):
            return None
        run_id, sent = json.loads(note.read_text()) if note.exists() else ("", 0)
        if not store.active(run_id):
            run_id, sent = create(*json.loads(heading)), len(heading)
        file.seek(sent)
        whole = itertools.takewhile(lambda line: line.endswith(b"\n"), file)
        while True:
            storage.write_text(note, json.dumps([run_id, sent]))
            if not (lines := list(itertools.islice(whole, LINES_PER_BATCH))):
                return run_id
            steps = map(json.loads, lines)
            points = [(name, row[name], int(when * 1000), step) for step, when, row in steps for name in row]
            store.log(run_id, points)
            sent += sum(map(len, lines))


def forget(folder: CaseFolder) -> None:
    """Once the store holds all of it."""
    for file in folder.metrics, folder.metrics.with_suffix(".sent"):
        file.unlink(missing_ok=True)
