"""The controller's half: one job's views, from before its first launch to after its last."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from suite import git
from suite.case import Case
from suite.views import copies, leftovers, mounts
from suite.views.spares import Spares
from suite.views.survey import Survey, changed, survey, with_folders
from suite.views.view import View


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
    """The ranks of some node could not reach their view."""


class Views:
    def __init__(self, candidate: Case, store: Path, ours: Sequence[Path] = ()) -> None:
        """`ours` are the places in the working tree that the suite itself writes to meanwhile."""
        self._home, self._discard = Path(candidate.tree.root), candidate.discard_writes
        self._numbers, self._ours = itertools.count(), {store, Path(tempfile.gettempdir()), *ours}
        self._tracked = with_folders(git.listing(self._home, "ls-files", "-z", "--recurse-submodules"))
        self._leftovers = leftovers.find(self._home) - self._tracked
        self.writes, self._spares = Writes(), Spares()
        self.last_wrote = False
        """Whether anything was written in the view that was left last."""
        self._verified: View | None = None
        self._before = View(store, store / "before", self._home)
        self._before.origin.parent.mkdir()
        self._before.origin.symlink_to(self._home)
        self._found = self._snapshot(self._before)

    def for_helper(self, case: Case) -> contextlib.AbstractContextManager[View]:
        return self._using(self._of(case))

    @contextlib.contextmanager
    def for_ranks(self, case: Case, mode: str) -> Iterator[View]:
        """A job's first verified launch is the candidate's, and only its writes may be real."""
        if mode == "verified" and self._verified is None:
            chosen = self._for_candidate(case)
        else:
            chosen = self._using(self._as_left() if mode == "resumed" else self._of(case))
        with chosen as view:
            yield view
            self.writes.unguarded |= case.nodes > 1 and 0 < len(view.logged("entered")) < case.world_size

    def try_again(self, view: View) -> None:
        """The launch in `view` never trained, so the next takes its place."""
        if view is self._verified:
            self._verified = None

    @contextlib.contextmanager
    def _using(self, view: View) -> Iterator[View]:
        try:
            yield view
        finally:
            self.last_wrote = bool(view.logged("wrote"))
            self.writes.escaped.update(view.logged("wrote outside"))
            if view is not self._verified:
                self.writes.leaked.update(view.logged("read outside") if not self._discard else ())
                self._spares.give_back(view)

    @contextlib.contextmanager
    def _for_candidate(self, case: Case) -> Iterator[View]:
        untracked = {name for name, entry in self._found.items() if entry.kind == "file"} - self._tracked
        view = self._of(case) if self._discard else replace(self._before, in_place=True)
        view = self._verified = replace(view, noted=frozenset(untracked | self._leftovers))
        before = survey(view.root, self._found, follow=False) if self._discard else self._found
        try:
            with self._using(view):
                yield view
        finally:
            self.writes.written = self._discarded(view, before) if self._discard else self._real(view)
            self.writes.carried_over = set(view.logged("read")) & untracked & self.writes.written
            self.writes.carried_over |= set(view.logged("read")) & self._leftovers

    def _discarded(self, view: View, before: Survey) -> set[str]:
        through_links = survey(view.upper, (), follow=False) if view.upper.exists() else {}
        found = changed(before, survey(view.root, self._found, follow=False)) | changed({}, through_links)
        return found | self._logged(view, view.root)

    def _real(self, view: View) -> set[str]:
        unseen = {self._home / name for name, entry in self._found.items() if entry.kind == "opaque"}
        after = survey(self._home, self._tracked, self._ours | unseen) if self._home.is_dir() else {}
        written = (changed(self._found, after) - _open_here(self._home)) | self._logged(view, self._home)
        for name in written:
            if copies.is_ours(view, view.root / name) and (view.root / name).parent.resolve().is_relative_to(view.root):
                (view.root / name).unlink()  # written past the hook: better gone than seen
        self._spares = Spares()  # one may link to a file that has just been dropped
        made = {name for name in with_folders(written) - {"."} if not _existed(view, name, self._found)}
        leftovers.remember(self._home, self._leftovers | made)
        return written

    def _logged(self, view: View, root: Path) -> set[str]:
        """Without the temporary files that came and went."""
        return {name for name in view.logged("wrote") if (root / name).is_file()}

    def _snapshot(self, view: View) -> Survey:
        found = survey(self._home, self._tracked, self._ours)
        copies.snapshot(view, found, self._tracked)
        return found

    def _new(self) -> View:
        return replace(self._before, folder=self._before.store / str(next(self._numbers)))

    def _of(self, case: Case) -> View:
        """The case's version, with the untracked files as they were before the first launch."""
        # An untracked file that the case names by its absolute path is the same for both versions.
        paths = re.findall(rf"{re.escape(str(self._home))}/([^\s,'\"\\]+)", str([case.data, case.model.options]))
        named = frozenset(map(os.path.normpath, paths if case.tree.home else ())) - self._tracked
        view = self._spares.take((case.tree.root, named), lambda: self._make(case, named))
        return replace(view, noted=frozenset(() if self._discard else self.writes.written))

    def _make(self, case: Case, named: frozenset[str]) -> View:
        view, source = self._new(), self._before.root
        if case.tree.home:
            source = view.folder.with_suffix(".checkout")  # so that links to its large files are ours too
            source.symlink_to(case.tree.root)
        view.root.mkdir(parents=True)
        for child in source.iterdir():
            copies.clone(Path(child.name), source, view, self._before)
        if case.tree.home:
            for name in sorted(named):
                if not (name.startswith("..") or os.path.lexists(view.root / name)):
                    copies.detach(view, (view.root / name).parent)
                    (view.root / name).parent.mkdir(parents=True, exist_ok=True)
                    copies.clone(Path(name), self._before.root, view, self._before)
            for name in sorted(self._leftovers, reverse=True):  # such as features that the new code cached
                copies.hide(view, name)
        return copies.with_neighbours(view)

    def _as_left(self) -> View:
        """By the candidate's verified launch."""
        if self._verified and self._discard:
            for holder in self._verified.folder.glob(f"{mounts.HOLDER}*"):
                holder.unlink()
            return self._verified
        view = self._new()
        self._snapshot(view)
        return copies.with_neighbours(view)


def _existed(before: View, name: str, found: Survey) -> bool:
    return name in found or os.path.lexists(before.root / name)


def _open_here(home: Path) -> set[str]:
    """Such as the file that this command's output goes to."""
    paths = []
    for descriptor in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):  # another thread has closed it
            paths.append(descriptor.readlink())
    return {str(path.relative_to(home)) for path in paths if path.is_relative_to(home)}
