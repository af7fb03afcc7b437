"""Repeating a red case up to its first red step, with every sublayer watched, to find the first that differs.

Between two versions, and for a NaN, it is repeated once more with every operator watched.
"""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from suite import checks
from suite.checks.drift import long_runs, miniatures
from suite.checks.drift.bits import first_difference
from suite.checks.first_layer import AGREES, Culprit, Pair, Search, gaps, operators
from suite.checks.limits import Tolerance
from suite.gate import against, alike, miniature, reproducer, wider
from suite.gate.version import Machine, Version, inspect
from suite.redaction import redacted
from suite.runtime.launch.scratch import scratch
from suite.runtime.launch.worker import Worker
from suite.schema import storage
from suite.schema.baseline import Baseline
from suite.schema.case import SHORT
from suite.schema.messages import Compared, Digests, Role
from suite.schema.record import Diagnosis, Effect, Record
from suite.schema.verdict import Finding
from suite.trace.activations import Excerpt, Recording
from suite.trace.site import Site
from suite.vcs import git

AGAINST_THE_REFERENCE = "loss", "gradients", "buffers"
DIAGNOSED = "finite", *AGAINST_THE_REFERENCE, "drift"
IN_OPERATORS = "data", "forward", "loss", "backward"
"""The phases whose operators are watched."""
LOG = "first-layer"


@dataclass
class Seen:
    """What one such launch sends."""

    ranks: dict[int, dict[int, Recording]] = field(default_factory=dict)
    """By step and rank, and the reference's by step and shard."""
    reference: dict[int, dict[int, Recording]] = field(default_factory=dict)
    compared: dict[int | None, Compared] = field(default_factory=dict)
    digests: dict[tuple[int, int], list[str]] = field(default_factory=dict)
    excerpt: Excerpt | None = None

    def __call__(self, worker: Worker, message: Any) -> None:
        if isinstance(message, Recording) and worker.role == "rank":
            self.ranks.setdefault(message.step, {})[worker.rank] = message
        elif isinstance(message, Recording):
            self.reference.setdefault(message.step, {}).setdefault(message.position.shard, message)
        elif isinstance(message, Excerpt):
            self.excerpt = message
        elif isinstance(message, Compared):
            self.compared = {message.step: message}
        elif isinstance(message, Digests):
            self.digests[message.step, worker.rank] = sorted(digest for _, digest in message.tensors.values())


def diagnosed(
    record: Record, baseline: Baseline | None, ours: Version, other: Version | None, machine: Machine, folder: Path
) -> Record:
    """The record with its diagnosis, if one can be had. Nothing that goes wrong here touches the verdict."""
    found, small = None, record.miniature
    if small and checks.judge(record, baseline)[0].miniature:
        then = pair[1] if (pair := miniatures.paired(record, baseline)) else None
        return replace(record, miniature=diagnosed(small, then, ours, other, machine, folder))
    plan = record.setup.shortening
    ours = miniature.shortened(ours, plan)
    with _logged(machine):
        failures = _to_explain(record, baseline)
        if not failures:
            return record
        repeat = Repeat(record, failures, machine, folder)
        if failures[0].check == "drift":
            assert baseline
            with scratch() as root:
                other = other or recorded_by(baseline, ours, machine, root)
                onset = _onset(record, baseline)
                found = repeat.against_version(ours, miniature.shortened(other, plan), onset) if other else None
        elif failures[0].check == "finite":
            found = repeat.alone(ours)
        elif record.wider.comparisons:  # only that repeat shows the fault, and it is held to float32's limits
            repeat = replace(repeat, record=replace(record, case=replace(record.case, precision="fp32")))
            found = repeat.against_reference(
                wider.widened(record.wider.precision, alike.version(record, ours), machine)
            )
        else:
            found = repeat.against_reference(alike.version(record, ours))
            if found and other and baseline and _onset(record, baseline) == repeat.step:
                found = repeat.with_operator(found, repeat.step, ours, miniature.shortened(other, plan))
    if found is None:
        return record
    layer, site = found
    compared_with = baseline.origin.name if baseline and failures[0].check == "drift" else None
    site = replace(site, changes=redacted(site.changes))
    return replace(record, diagnosis=Diagnosis(repeat.step, layer, site, compared_with))


def _onset(record: Record, baseline: Baseline) -> int | None:
    return first_difference(*(each.trace for each in long_runs.early(record, baseline)))


@contextlib.contextmanager
def _logged(machine: Machine) -> Iterator[None]:
    """What was found before an error still holds."""
    try:
        yield
    except Exception:
        with contextlib.suppress(OSError):
            machine.save_log(LOG, redacted(traceback.format_exc()))


def recorded_by(baseline: Baseline, ours: Version, machine: Machine, root: Path) -> Version | None:
    """A stored baseline has no activations, but its commit can make them again."""
    tree = ours.case.tree
    commit = baseline.origin.commit and git.commit(Path(tree.root), baseline.origin.commit)
    if not commit or (commit == tree.commit and not tree.dirty and not ours.case.fault):
        return None
    case = replace(ours.case, tree=against.exported(tree, commit, root)[0], fault=None)
    return inspect(case, machine.servers, machine.sandboxes)


def _to_explain(record: Record, baseline: Baseline | None) -> list[Finding]:
    """The failures of one check at the first red step. A later step's would be effects of what is already named."""
    if "Layer.__call__" not in record.patches.get("capture", ()) or record.noted(Effect.NOT_APPLICABLE, "diagnosis"):
        return []  # a static program calls no layers
    failures = [each for each in checks.judge(record, baseline) if each.status == "fail"]
    first = [each for each in failures if each.step is not None and each.step == failures[0].step]
    check = next((each.check for each in first if each.check in DIAGNOSED), None)
    if first and first[0].check == "completion":
        return []
    if first and (first[0].step or 0) >= max(SHORT, record.case.detailed_steps):
        return []  # it would take the long run over again
    if check == "drift" and (baseline is None or baseline.spread):
        return []  # code that never repeats itself differs everywhere
    alike = AGAINST_THE_REFERENCE if check in AGAINST_THE_REFERENCE else (check,)
    return [each for each in first if each.check in alike]


@dataclass(frozen=True)
class Repeat:
    record: Record
    failures: list[Finding]
    machine: Machine
    folder: Path
    """The case's."""

    @property
    def step(self) -> int:
        return self.failures[0].step or 0

    def alone(self, version: Version) -> Culprit | None:
        def pairs(**watching: Any) -> list[Pair]:
            recordings = self._launch(version, (self.step,), ["rank"], **watching).ranks.get(self.step, {})
            return [Pair(rank, each, each) for rank, each in sorted(recordings.items())]

        found = self._search(pairs())
        if found is None or found[1].phase not in IN_OPERATORS:
            return found
        with _logged(self.machine):
            if first := operators.first_non_finite(pairs(operators=True), *found):
                return found[0], first.named_in(found[1])
        return found

    def against_reference(self, version: Version) -> Culprit | None:
        seen = self._launch(version, (self.step,), ["rank", "reference"])
        ranks, theirs = seen.ranks.get(self.step, {}), seen.reference.get(self.step, {})
        if not theirs or self.step not in seen.compared:
            return None
        if Tolerance.of(self.record).within_limits(seen.compared[self.step].comparisons):
            return None  # it did not happen again
        aliases = next(iter(theirs.values())).aliases
        failures = [replace(each, tensor=aliases.get(each.tensor or "", each.tensor)) for each in self.failures]
        return replace(self, failures=failures)._search(gaps.with_reference(ranks, theirs))

    def against_version(self, ours: Version, other: Version, onset: int | None) -> Culprit | None:
        """A small change is still within its limit at the step where it shows best, when the weights are yet alike."""
        evaluation = onset is None or onset > self.step
        steps = {self.step} if onset is None else {self.step, min(self.step, onset)}
        if evaluation and self.step == ours.case.steps - 1:  # what follows the last step is reported with it
            steps.add(self.step + 1)
        now, then = (self._launch(version, tuple(sorted(steps)), ["rank"]) for version in (ours, other))
        searched = [(self._search(_paired(now, then, step), evaluation), step) for step in sorted(steps)]
        results = [(found, step) for found, step in searched if found] or searched
        found, step = next((each for each in results if each[0] and each[0][0] is not None), results[-1])
        same = all(now.digests.get(key) == then.digests.get(key) for key in now.digests if key[0] == self.step)
        if found is None or (same and found[1] == AGREES):
            return None
        return self.with_operator(found, step, ours, other)

    def with_operator(self, found: Culprit, step: int, ours: Version, other: Version) -> Culprit:
        with _logged(self.machine):
            return found[0], self._operator(*found, step, ours, other)
        return found

    def _operator(self, layer: str | None, site: Site, step: int, ours: Version, other: Version) -> Site:
        if site.phase not in IN_OPERATORS:
            return site
        now, then = (self._launch(version, (step,), ["rank"], operators=True) for version in (ours, other))
        pairs = [pair for pair in _paired(now, then, step) if pair.ours.operators and pair.theirs.operators]
        limit = Search(self.record, self.failures, pairs).limit
        if (first := operators.first_that_differs(pairs, layer, site, limit)) is None:
            return site
        site = first.named_in(site)
        if ours.case.python != other.case.python:
            with _logged(self.machine):
                wanted = first.rank, first.operator.number, first.operator.backward
                excerpt = self._launch(ours, (step,), ["rank"], excerpt=wanted).excerpt
                script = reproducer.written(excerpt, first.operator.name, min(limit, first.error / 2), ours, other)
                storage.write_text(path := self.folder / f"reproduce_{first.operator.name}.py", script)
                return replace(site, script=str(path))
        return site

    def _search(self, pairs: list[Pair], evaluation: bool = False) -> Culprit | None:
        if len(pairs) < self.record.case.world_size:
            return None
        return Search(self.record, self.failures, sorted(pairs, key=lambda pair: pair.rank), evaluation).run()

    def _launch(self, version: Version, steps: tuple[int, ...], roles: list[Role], **watching: Any) -> Seen:
        def done(seen: Seen) -> bool:
            recorded = len(seen.ranks.get(steps[-1], ())) == version.case.world_size
            return recorded and ("reference" not in roles or self.step in seen.compared)

        launch, seen = self.machine.run(replace(version.task("verified"), watched=steps, **watching), roles, Seen, done)
        if launch.failure and not done(seen):
            self.machine.save_log(LOG, f"{launch.failure.message}\n{launch.failure.log}")
        return seen


def _paired(now: Seen, then: Seen, step: int) -> list[Pair]:
    own, theirs = now.ranks.get(step, {}), then.ranks.get(step, {})
    return [Pair(rank, own[rank], theirs[rank]) for rank in sorted(own.keys() & theirs.keys())]
