"""Temporary files that go away even if this process is killed."""

from __future__ import annotations

import contextlib
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path


def removing(path: Path, then: str = ":", cwd: Path | None = None) -> contextlib.AbstractContextManager[object]:
    """Remove `path` when the block or this process ends, and run the shell command `then`, in which it is $0."""
    # The shell's read ends when its input closes, which happens however this process ends. A scheduler that
    # cancels a job signals every process in it, so the shell ignores that.
    janitor = ["sh", "-c", f'trap "" HUP INT TERM; read -r _; rm -rf -- "$0"; {then}', str(path)]
    quiet = subprocess.DEVNULL
    return subprocess.Popen(janitor, cwd=cwd, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True)


@contextlib.contextmanager
def scratch() -> Iterator[Path]:
    folder = Path(tempfile.mkdtemp(prefix="suite-")).resolve()
    with removing(folder):
        yield folder
