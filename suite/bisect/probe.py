"""One probe: a real `suite run`, in a process of its own."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

from suite import storage
from suite.runtime.launch import interrupt
from suite.verdict import CaseVerdict, Verdict

POLL = 0.1
MAIN = "import sys; sys.path[:] = filter(None, sys.path); from suite.cli.main import main; main()"
"""Not `-m suite`, under which a checkout of the suite in the working directory would be the harness."""


@dataclass(frozen=True)
class Site:
    """Where and how one candidate is run against the good one."""

    workdir: Path
    arguments: list[str]
    environment: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Unjudged:
    status: int
    why: str


def run(site: Site, overrides: list[str], store: str, out: Path) -> CaseVerdict | Unjudged:
    # A baseline file would take the good version's place, and one probe's checkpoint would reach the next.
    fixed = ["baseline.dir=null", "baseline.missing=ignore", "discard_writes=true", f"out={out}"]
    command = [sys.executable, "-c", MAIN, "run", *site.arguments, *overrides, *fixed]
    status, errors = _wait(command, site.workdir, os.environ | site.environment | {"MLFLOW_TRACKING_URI": store})
    if status == 2 or not (out / "verdict.json").exists():
        complaint = errors.rpartition("suite: ")[2].strip()
        return Unjudged(status, complaint or f"`suite run` ended with status {status}")
    verdict = storage.load(out / "verdict.json", Verdict)
    if status not in (0, 1):
        return Unjudged(status, " ".join([verdict.cases[0].reason, *verdict.problems[:1]]).strip())
    return verdict.cases[0]


def _wait(command: list[str], workdir: Path, environment: dict[str, str]) -> tuple[int, str]:
    interrupt.check()
    quiet, errors = subprocess.DEVNULL, None
    with subprocess.Popen(
        command, cwd=workdir, env=environment, stdin=quiet, stdout=quiet, stderr=subprocess.PIPE
    ) as process:
        while errors is None and not interrupt.reason():
            with contextlib.suppress(subprocess.TimeoutExpired):
                errors = process.communicate(timeout=POLL)[1]
        if errors is None:
            process.terminate()  # once: it stops its ranks, and marks its run as killed
            errors = process.communicate()[1]
    interrupt.check()
    return process.returncode, errors.decode(errors="replace")
