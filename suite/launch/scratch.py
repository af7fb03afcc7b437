"""A temporary folder that goes away even if this process is killed."""

from __future__ import annotations

import contextlib
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def scratch() -> Iterator[Path]:
    folder = tempfile.mkdtemp(prefix="suite-")
    # The shell's read ends when its input closes, which happens however this process ends.
    janitor = ["sh", "-c", 'read -r _; rm -rf -- "$0"', folder]
    with subprocess.Popen(janitor, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, start_new_session=True):
        yield Path(folder).resolve()
