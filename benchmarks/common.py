"""What the benchmarks share."""

from __future__ import annotations

import contextlib
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from suite.config import tree
from suite.config.composer import Composer
from suite.gate.version import Machine, Version, inspect
from suite.runtime.launch.servers import Servers


@contextlib.contextmanager
def machine() -> Iterator[Machine]:
    with contextlib.closing(Servers()) as servers:
        yield Machine(servers)


def version(on: Machine, *overrides: str) -> Version:
    return inspect(Composer(tree.working(Path.cwd())).case(["device=cpu", *overrides])[0], on.servers)


@contextlib.contextmanager
def folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="benchmark-") as path:
        yield Path(path)


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started
