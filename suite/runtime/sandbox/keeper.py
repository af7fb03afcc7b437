"""The controller's half: one job's sandboxes, from before its first launch to after its last."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from suite.runtime.sandbox import copies, leftovers, mounts
from suite.runtime.sandbox.sandbox import Sandbox
from suite.runtime.sandbox.spares import Spares
from suite.runtime.sandbox.survey import Survey, changed, survey, with_folders
from suite.schema.case import Case
from suite.vcs import git


@dataclass
class Writes:
    """What a job's launches did with the repository's files, by their paths in it."""

    written: set[str] = field(default_factory=set)
    """By the candidate's verified launch."""
    carried_over: set[str] = field(default_factory=set)
    """What that launch read of an earlier run's writing."""
    escaped: set[str] = field(default_factory=set)
    """Written to the working tree by a launch that should have left it alone."""
    leaked: set[str] = field(default_factory=set)
    """Written by the candidate, and then read by another launch."""
    unguarded: bool = False
    """The ranks of some node could not reach their sandbox."""


class Sandboxes:
    def __init__(self, home: Path, store: Path, ours: Sequence[Path] = (), discard: bool = True) -> None:
        """`ours` are the places in the working tree that the suite itself writes to meanwhile."""
        self._home, self._discard = home, discard
        self._numbers, self._ours = itertools.count(), {store, Path(tempfile.gettempdir()), *ours}
        self._tracked = with_folders(git.listing(self._home, "ls-files", "-z", "--recurse-submodules"))
        self._leftovers = leftovers.find(self._home) - self._tracked
        self.writes, self._spares = Writes(), Spares()
        self.last_wrote = False
        """Whether anything was written in the sandbox that was left last."""
        self._verified: Sandbox | None = None
        self._before = Sandbox(store, store / "before", self._home)
        self._before.origin.parent.mkdir()
        self._before.origin.symlink_to(self._home)
        self._found = self._snapshot(self._before)

    def for_command(self) -> Sandbox:
        return copies.with_neighbours(self._before)

    def for_helper(self, case: Case) -> contextlib.AbstractContextManager[Sandbox]:
        return self._using(self._of(case))

    @contextlib.contextmanager
    def for_ranks(self, case: Case, mode: str) -> Iterator[Sandbox]:
        """A job's first verified launch is the candidate's, and only its writes may be real."""
        if mode == "verified" and self._verified is None:
            chosen = self._for_candidate(case)
        else:
            chosen = self._using(self._as_left() if mode == "resumed" else self._of(case))
        with chosen as sandbox:
            yield sandbox
            self.writes.unguarded |= case.nodes > 1 and 0 < len(sandbox.logged("entered")) < case.world_size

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
            self.writes.escaped.update(sandbox.logged("wrote outside"))
            if sandbox is not self._verified:
                self.writes.leaked.update(sandbox.logged("read outside") if not self._discard else ())
                self._spares.give_back(sandbox)

    @contextlib.contextmanager
    def _for_candidate(self, case: Case) -> Iterator[Sandbox]:
        untracked = {name for name, entry in self._found.items() if entry.kind == "file"} - self._tracked
        sandbox = self._of(case) if self._discard else replace(self._before, in_place=True)
        sandbox = self._verified = replace(sandbox, noted=frozenset(untracked | self._leftovers))
        before = survey(sandbox.root, self._found, follow=False) if self._discard else self._found
        try:
            with self._using(sandbox):
                yield sandbox
        finally:
            self.writes.written = self._discarded(sandbox, before) if self._discard else self._real(sandbox)
            self.writes.carried_over = set(sandbox.logged("read")) & untracked & self.writes.written
            self.writes.carried_over |= set(sandbox.logged("read")) & self._leftovers

    def _discarded(self, sandbox: Sandbox, before: Survey) -> set[str]:
        through_links = survey(sandbox.upper, (), follow=False) if sandbox.upper.exists() else {}
        found = changed(before, survey(sandbox.root, self._found, follow=False)) | changed({}, through_links)
        return found | self._logged(sandbox, sandbox.root)

    def _real(self, sandbox: Sandbox) -> set[str]:
        unseen = {self._home / name for name, entry in self._found.items() if entry.kind == "opaque"}
        after = survey(self._home, self._tracked, self._ours | unseen) if self._home.is_dir() else {}
        written = (changed(self._found, after) - _open_here(self._home)) | self._logged(sandbox, self._home)
        for name in written:
            if copies.is_ours(sandbox, sandbox.root / name) and (sandbox.root / name).parent.resolve().is_relative_to(
                sandbox.root
            ):
                (sandbox.root / name).unlink()  # written past the hook: better gone than seen
        self._spares = Spares()  # one may link to a file that has just been dropped
        made = {name for name in with_folders(written) - {"."} if not _existed(sandbox, name, self._found)}
        leftovers.remember(self._home, self._leftovers | made)
        return written

    def _logged(self, sandbox: Sandbox, root: Path) -> set[str]:
        """Without the temporary files that came and went."""
        return {name for name in sandbox.logged("wrote") if (root / name).is_file()}

    def _snapshot(self, sandbox: Sandbox) -> Survey:
        found = survey(self._home, self._tracked, self._ours)
        copies.snapshot(sandbox, found, self._tracked)
        return found

    def _new(self) -> Sandbox:
        return replace(self._before, folder=self._before.store / str(next(self._numbers)))

    def _of(self, case: Case) -> Sandbox:
        """The case's version, with the untracked files as they were before the first launch."""
        # An untracked file that the case names by its absolute path is the same for both versions.
        paths = re.findall(rf"{re.escape(str(self._home))}/([^\s,'\"\\]+)", str([case.data, case.model.options]))
        named = frozenset(map(os.path.normpath, paths if case.tree.home else ())) - self._tracked
        sandbox = self._spares.take((case.tree.root, named), lambda: self._make(case, named))
        return replace(sandbox, noted=frozenset(() if self._discard else self.writes.written))

    def _make(self, case: Case, named: frozenset[str]) -> Sandbox:
        sandbox, source = self._new(), self._before.root
        if case.tree.home:
            source = sandbox.folder.with_suffix(".checkout")  # so that links to its large files are ours too
            source.symlink_to(case.tree.root)
        sandbox.root.mkdir(parents=True)
        for child in source.iterdir():
            copies.clone(Path(child.name), source, sandbox, self._before)
        if case.tree.home:
            for name in sorted(named):
                if not (name.startswith("..") or os.path.lexists(sandbox.root / name)):
                    copies.detach(sandbox, (sandbox.root / name).parent)
                    (sandbox.root / name).parent.mkdir(parents=True, exist_ok=True)
                    copies.clone(Path(name), self._before.root, sandbox, self._before)
            for name in sorted(self._leftovers, reverse=True):  # such as features that the new code cached
                copies.hide(sandbox, name)
        return copies.with_neighbours(sandbox)

    def _as_left(self) -> Sandbox:
        """By the candidate's verified launch."""
        if self._verified and self._discard:
            for holder in self._verified.folder.glob(f"{mounts.HOLDER}*"):
                holder.unlink()
            return self._verified
        sandbox = self._new()
        self._snapshot(sandbox)
        return copies.with_neighbours(sandbox)


def _existed(before: Sandbox, name: str, found: Survey) -> bool:
    return name in found or os.path.lexists(before.root / name)


def _open_here(home: Path) -> set[str]:
    """Such as the file that this command's output goes to."""
    paths = []
    for descriptor in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):  # another thread has closed it
            paths.append(descriptor.readlink())
    return {str(path.relative_to(home)) for path in paths if path.is_relative_to(home)}
