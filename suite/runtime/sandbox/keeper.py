"""The controller's half: one job's sandboxes, from before its first launch to after its last."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from suite.runtime.sandbox import changes, copies, leftovers, mounts
from suite.runtime.sandbox.files import Files, Use, stands_for
from suite.runtime.sandbox.sandbox import Sandbox
from suite.runtime.sandbox.spares import Spares, Stamps, stamps
from suite.runtime.sandbox.survey import Survey, changed, survey, with_folders
from suite.schema.case import Case
from suite.vcs import git


@dataclass
class Writes:
    """What the candidate's verified launch did with files, by their paths in the repository or else absolute ones."""

    written: set[str] = field(default_factory=set)
    """Or deleted."""
    deleted: set[str] = field(default_factory=set)
    carried_over: set[str] = field(default_factory=set)
    """What it read of an earlier run's writing."""
    withheld: set[str] = field(default_factory=set)
    """The services that it would have written to."""
    unshared: bool = False
    """The ranks of some node could not reach the sandbox, and had one of their own."""


class Sandboxes:
    def __init__(self, home: Path, base: Path, ours: Sequence[Path] = (), discard: bool = True) -> None:
        """`ours` are the places in the working tree that the suite itself writes to meanwhile."""
        self._home, self._discard = home, discard
        self._numbers, self._ours = itertools.count(), {base, Path(tempfile.gettempdir()), *ours}
        self._tracked = with_folders(git.listing(self._home, "ls-files", "-z", "--recurse-submodules"))
        self._leftovers = leftovers.find(self._home) - self._tracked
        self.writes, self._spares = Writes(), Spares()
        self.last_wrote = False
        """Whether anything was written in the sandbox that was left last."""
        self._verified: Sandbox | None = None
        self._saved: Sandbox | None = None
        self._left = base / "left"
        self._before = Sandbox(base, base / "before", self._home)
        self._before.origin.parent.mkdir()
        self._before.origin.symlink_to(self._home)
        self._found = self._snapshot(self._before)

    def for_helper(self, case: Case) -> contextlib.AbstractContextManager[Sandbox]:
        return self._using(self._of(case))

    @contextlib.contextmanager
    def for_ranks(self, case: Case, mode: str) -> Iterator[Sandbox]:
        """A job's first verified launch is the candidate's, and only its writes may be real."""
        if mode == "verified" and self._verified is None:
            chosen = self._for_candidate(case)
        elif mode == "saving":
            chosen = self._to_resume_from(case)
        else:
            chosen = self._using(self._as_left() if mode == "resumed" and self._saved else self._of(case))
        with chosen as sandbox:
            yield sandbox
            self.writes.unshared |= case.nodes > 1 and 0 < len(sandbox.logged("entered")) < case.world_size

    def try_again(self, sandbox: Sandbox) -> None:
        """The launch in `sandbox` never trained, so the next takes its place."""
        if sandbox is self._verified:
            self._verified = None

    @contextlib.contextmanager
    def _using(self, sandbox: Sandbox) -> Iterator[Sandbox]:
        try:
            yield sandbox
        finally:
            self.last_wrote = bool(sandbox.logged("wrote"))
            if sandbox is not self._verified:
                self._spares.give_back(sandbox)

    @contextlib.contextmanager
    def _for_candidate(self, case: Case) -> Iterator[Sandbox]:
        untracked = {name for name, entry in self._found.items() if entry.kind == "file"} - self._tracked
        sandbox = self._of(case) if self._discard else replace(self._before, in_place=True)
        sandbox = self._verified = replace(sandbox, noted=frozenset(untracked | self._leftovers))
        then = dict(stamps(sandbox.tree)) if self._discard else {}
        try:
            with self._using(sandbox):
                yield sandbox
        finally:
            self.writes.written, self.writes.deleted = self._discarded(sandbox, then) if self._discard else self._real()
            self.writes.withheld = set(sandbox.logged("withheld"))
            read = {changes.shown(sandbox, path) for path in sandbox.logged("read")}
            self.writes.carried_over = read & ((untracked & self.writes.written) | self._leftovers)

    def _discarded(self, sandbox: Sandbox, then: Stamps) -> changes.Changes:
        found = changes.between(self._before, sandbox, [*changes.touched(sandbox, then), *sandbox.logged("wrote")])
        found.written.update(changed({}, survey(sandbox.upper, (), follow=False)) if sandbox.upper.exists() else ())
        return found

    def _real(self) -> changes.Changes:
        before = self._before
        unseen = {self._home / name for name, entry in self._found.items() if entry.kind == "opaque"}
        after = survey(self._home, self._tracked, self._ours | unseen) if self._home.is_dir() else {}
        surveyed = changed(self._found, after) - _open_here(self._home)
        written = surveyed | (changes.between(before, None, before.logged("wrote")).written - with_folders(surveyed))
        for name in surveyed:
            if stands_for(path := before.root / name) and path.parent.resolve().is_relative_to(before.root):
                path.unlink()  # written by another program: better gone than seen
        self._spares = Spares()  # one may link to a file that has just been dropped
        inside = with_folders([name for name in written if not name.startswith("/")]) - {"."}
        leftovers.remember(self._home, self._leftovers | {n for n in inside if not _existed(before, n, self._found)})
        return changes.Changes(written, {name for name in written if not os.path.lexists(self._home / name)})

    def _snapshot(self, sandbox: Sandbox) -> Survey:
        found = survey(self._home, self._tracked, self._ours)
        copies.snapshot(sandbox, found, self._tracked)
        return found

    def _new(self) -> Sandbox:
        return replace(self._before, folder=self._before.base / str(next(self._numbers)))

    def _of(self, case: Case) -> Sandbox:
        """The case's version, with the untracked files as they were before the first launch."""
        # An untracked file that the case names by its absolute path is the same for both versions.
        paths = re.findall(rf"{re.escape(str(self._home))}/([^\s,'\"\\]+)", str([case.data, case.model.options]))
        named = frozenset(map(os.path.normpath, paths if case.tree.home else ())) - self._tracked
        return self._spares.take((case.tree.root, named), lambda: self._make(case, named))

    def _make(self, case: Case, named: frozenset[str]) -> Sandbox:
        sandbox, source = self._new(), Path(case.tree.root) if case.tree.home else self._before.root
        copies.surround(sandbox, self._before)
        sandbox.root.mkdir(parents=True)
        for child in source.iterdir():
            copies.clone(Path(child.name), source, sandbox, self._before)
        if case.tree.home:
            for name in sorted(named):
                if not (name.startswith("..") or os.path.lexists(sandbox.root / name)):
                    Files(sandbox).claim(str(self._home / name), Use.ADD)
                    (sandbox.root / name).parent.mkdir(parents=True, exist_ok=True)
                    copies.clone(Path(name), self._before.root, sandbox, self._before)
            for name in sorted(self._leftovers, reverse=True):  # such as features that the new code cached
                copies.hide(sandbox, name)
        return copies.with_neighbours(sandbox)

    @contextlib.contextmanager
    def _to_resume_from(self, case: Case) -> Iterator[Sandbox]:
        with self._using(self._of(case)) as sandbox:
            yield sandbox
            shutil.rmtree(self._left, ignore_errors=True)
            self._left.mkdir()
            for part in sandbox.folder.iterdir():
                if not part.name.startswith((mounts.HOLDER, mounts.WORK)):
                    part.rename(self._left / part.name)
            self._saved = sandbox

    def _as_left(self) -> Sandbox:
        """By the last launch that saved, and in the same place, since a checkpoint may hold absolute paths."""
        assert self._saved
        # Unlike shutil, cp copies the device files with which an overlay marks a deletion.
        subprocess.run(["cp", "-a", "--reflink=auto", "-T", self._left, self._saved.folder], check=True)
        return self._saved


def _existed(before: Sandbox, name: str, found: Survey) -> bool:
    return name in found or os.path.lexists(before.root / name)


def _open_here(home: Path) -> set[str]:
    """Such as the file that this command's output goes to."""
    paths = []
    for descriptor in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):  # another thread has closed it
            paths.append(descriptor.readlink())
    return {str(path.relative_to(home)) for path in paths if path.is_relative_to(home)}
