"""Pins the seeds that a script would take from the system or the clock, so that two launches agree.

A reading is replaced where it is made, and only if it goes into a seed. So one that the script broadcasts stays common
to its ranks, and its timers, tokens and file names are left alone.
"""

from __future__ import annotations

import ast
import functools
import hashlib
import itertools
import linecache
import multiprocessing
import os
import random
import re
import sys
import tempfile
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from suite import callers
from suite.capture.script import generators
from suite.patches import Builtin, Function, Patches
from suite.programs.script import syntax
from suite.workloads import seeding

SEEDING = re.compile(r"(?i:(^|_)(re)?seed($|_))|^(default_rng|RandomState|Random|SeedSequence|PCG64|MT19937|Philox)$")
CLOCKS = "time", "perf_counter", "monotonic"
FROM_THE_SYSTEM = {
    "urandom",
    "token_bytes",
    "token_hex",
    "randbits",
    "randbelow",
    "uuid4",
    "SystemRandom",
    "SeedSequence",
}
DATES = {"now", "utcnow", "today"}
"""Methods of `datetime`, which cannot be patched. The seed that they go into is replaced."""


@functools.cache
def _calls_for_seeds(file: str) -> dict[int, set[str]]:
    """By line, the functions whose results go into a seed: directly, or through a few of the file's own names."""
    if not re.search("(?i:seed)|_rng|Random", "".join(linecache.getlines(file))):
        return {}
    tree = syntax.parsed(file)
    assigned, found = syntax.assigned(tree), defaultdict[int, set[str]](set)

    def follow(node: ast.AST, line: int, depth: int = 3) -> None:
        if isinstance(node, ast.Call):
            for each in line, node.lineno:
                found[each].add(syntax.name(node.func))
        for value in assigned.get(syntax.name(node), ()) if depth else ():
            follow(value, line, depth - 1)
        for part in () if SEEDING.search(syntax.name(node)) else ast.iter_child_nodes(node):
            follow(part, line, depth)

    for value in (value for name in assigned if SEEDING.search(name) for value in assigned[name]):
        follow(value, value.lineno)
    for call in (node for node in ast.walk(tree) if isinstance(node, ast.Call)):
        flags = [str(each.value) for each in call.args[:1] if isinstance(each, ast.Constant)]
        seeds = SEEDING.search(syntax.name(call.func)) or any(re.fullmatch(r"[-\w]*seed", each) for each in flags)
        given = [each.value for each in call.keywords if seeds or SEEDING.search(each.arg or "")]
        for value in [*given, *(call.args if seeds else ())]:
            follow(value, call.lineno)
    return found


def _for_seeds(frame: FrameType) -> set[str]:
    return _calls_for_seeds(frame.f_code.co_filename).get(frame.f_lineno, set())


class _Reading(Builtin):
    def __init__(self, read: Function, pinned: Function, draw: Callable[[FrameType], int]) -> None:
        super().__init__(read, pinned)
        self._read, self._draw = read, draw

    def __call__(self, *size: int) -> Any:
        frame = callers.nearest("random", "secrets", "uuid") if size else sys._getframe(1)
        meant = FROM_THE_SYSTEM if size else {self._name}
        if frame and callers.is_users(frame) and not meant.isdisjoint(_for_seeds(frame)):
            return self._replacement(self._draw(frame), *size)
        return self._read(*size)


class Entropy:
    def __init__(self, seed: int, rank: int) -> None:
        self._key, self._counts = (seed, rank), Counter[Any]()
        self._pinned, self._told = tempfile.TemporaryFile("a+"), set[str]()  # noqa: SIM115  (workers inherit it)

    def places(self) -> Iterator[str]:
        """The lines at which a seed has been pinned so far, in this process or in one of its workers."""
        yield from dict.fromkeys(os.pread(self._pinned.fileno(), 2**16, 0).decode().splitlines())

    def _next(self, *purpose: str) -> int:
        """No line number is part of it, so that an edit elsewhere in the script leaves it as it is."""
        workers = multiprocessing.current_process(), threading.current_thread()
        key = *self._key, *(getattr(each, "entropy", 0) for each in workers), *purpose
        self._counts[key] += 1
        return int.from_bytes(hashlib.sha256(repr((key, self._counts[key])).encode()).digest()[:4], "big") >> 1

    def draw(self, frame: FrameType) -> int:
        """Each library has its own order of calls, and a generator that it makes on import is not worth a word."""
        library = re.search(r"(?:site|dist)-packages/(\w+)", frame.f_code.co_filename)
        if (place := callers.place(frame)) not in self._told and not (library and _importing()):
            self._told.add(place)
            os.write(self._pinned.fileno(), f"{place}\n".encode())
        return self._next(library[1] if library else "")

    def install(self, patches: Patches) -> None:
        # Apart, as the generators of a plain launch are. A script that wants them alike seeds them itself.
        seeding.seed_all(*self._key)
        generators.tap_seeds(patches, self._seed)

        def system(number: int, size: int) -> bytes:
            return hashlib.shake_256(str(number).encode()).digest(size)

        readings: list[tuple[Any, str, Function]] = [(os, "urandom", system), (random, "_urandom", system)]
        readings += [(time, name, lambda number: number / 2) for name in CLOCKS]
        readings += [(time, f"{name}_ns", lambda number: number * 499_999_993) for name in CLOCKS]
        for owner, name, pinned in [*readings, (os, "getpid", lambda number: number % 2**22)]:
            patches.set(owner, name, _Reading(getattr(owner, name), pinned, self.draw))
        for kind in threading.Thread, multiprocessing.process.BaseProcess:
            patches.around(kind, "start")(self._start)
        patches.around(multiprocessing.process.BaseProcess, "_bootstrap")(self._reseeded)

    def _seed(self, given: Any) -> int | None:
        dated = (each for each in itertools.islice(callers.stack(), 3) if _for_seeds(each) & DATES)
        frame = callers.nearest("random") if given is None else next(dated, None)
        return self.draw(frame) if frame else None

    def _start(self, start: Function, /, worker: Any) -> None:
        """Each thread and process has its own order of calls."""
        worker.entropy = self._next(getattr(getattr(worker, "_target", None), "__name__", type(worker).__name__))
        start(worker)

    def _reseeded(self, run: Function, /, process: Any, *arguments: Any, **options: Any) -> Any:
        """In a new process, Python has just seeded its generator from the system."""
        generators.SEEDERS[0](process.entropy)
        return run(process, *arguments, **options)


def _importing() -> bool:
    return any(each.f_code.co_filename.startswith("<frozen importlib") for each in callers.outwards())
