"""Repeating a red case up to its first red step, with every sublayer watched, to find the first that differs."""

from __future__ import annotations

import contextlib
import traceback
from dataclasses import dataclass, field, replace
from typing import Any

from suite import checks
from suite.checks.drift.bits import first_difference
from suite.checks.first_layer import AGREES, Found, Pair, Search, gaps
from suite.checks.limits import Tolerance
from suite.gate import alike, wider
from suite.gate.version import Machine, Version
from suite.redaction import redacted
from suite.runtime.launch.worker import Worker
from suite.schema.baseline import Baseline
from suite.schema.messages import Compared, Digests, Role
from suite.schema.record import Diagnosis, Effect, Record
from suite.schema.verdict import Finding
from suite.trace.activations import Recording

AGAINST_THE_REFERENCE = "loss", "gradients", "buffers"
DIAGNOSED = "finite", *AGAINST_THE_REFERENCE, "drift"
LOG = "first-layer"


@dataclass
class Seen:
    """What one such launch sends."""

    ranks: dict[int, dict[int, Recording]] = field(default_factory=dict)
    """By step and rank, and the reference's by step and shard."""
    reference: dict[int, dict[int, Recording]] = field(default_factory=dict)
    compared: dict[int | None, Compared] = field(default_factory=dict)
    digests: dict[tuple[int, int], list[str]] = field(default_factory=dict)

    def __call__(self, worker: Worker, message: Any) -> None:
        if isinstance(message, Recording) and worker.role == "rank":
            self.ranks.setdefault(message.step, {})[worker.rank] = message
        elif isinstance(message, Recording):
            self.reference.setdefault(message.step, {}).setdefault(message.position.shard, message)
        elif isinstance(message, Compared):
            self.compared = {message.step: message}
        elif isinstance(message, Digests):
            self.digests[message.step, worker.rank] = sorted(digest for _, digest in message.tensors.values())


def diagnosed(
    record: Record, baseline: Baseline | None, ours: Version, other: Version | None, machine: Machine
) -> Record:
    """The record with its diagnosis, if one can be had. Nothing that goes wrong here touches the verdict."""
    try:
        failures = _to_explain(record, baseline, other)
        if not failures:
            return record
        repeat = Repeat(record, failures, machine)
        if failures[0].check == "drift":
            assert baseline and other
            found = repeat.against_version(ours, other, first_difference(record.trace, baseline.trace))
        elif failures[0].check == "finite":
            found = repeat.alone(ours)
        elif record.wider.comparisons:  # only that repeat shows the fault, and it is held to float32's limits
            repeat = replace(repeat, record=replace(record, case=replace(record.case, precision="fp32")))
            found = repeat.against_reference(
                wider.widened(record.wider.precision, alike.version(record, ours), machine)
            )
        else:
            found = repeat.against_reference(alike.version(record, ours))
    except Exception:
        with contextlib.suppress(OSError):
            machine.save_log(LOG, redacted(traceback.format_exc()))
        return record
    if found is None:
        return record
    layer, site = found
    against = baseline.origin.name if baseline and failures[0].check == "drift" else None
    site = replace(site, changes=redacted(site.changes))
    return replace(record, diagnosis=Diagnosis(repeat.step, layer, site, against))


def _to_explain(record: Record, baseline: Baseline | None, other: Version | None) -> list[Finding]:
    """The failures of one check at the first red step. A later step's would be effects of what is already named."""
    if "Layer.__call__" not in record.patches.get("capture", ()) or record.noted(Effect.NOT_APPLICABLE, "diagnosis"):
        return []  # a static program calls no layers
    failures = [each for each in checks.judge(record, baseline) if each.status == "fail"]
    first = [each for each in failures if each.step is not None and each.step == failures[0].step]
    check = next((each.check for each in first if each.check in DIAGNOSED), None)
    if first and first[0].check == "completion":
        return []
    if check == "drift" and (other is None or baseline is None or baseline.spread):
        return []  # a stored baseline has no activations, and code that never repeats itself differs everywhere
    alike = AGAINST_THE_REFERENCE if check in AGAINST_THE_REFERENCE else (check,)
    return [each for each in first if each.check in alike]


@dataclass(frozen=True)
class Repeat:
    record: Record
    failures: list[Finding]
    machine: Machine

    @property
    def step(self) -> int:
        return self.failures[0].step or 0

    def alone(self, version: Version) -> Found | None:
        recordings = self._launch(version, (self.step,), ["rank"]).ranks.get(self.step, {})
        return self._search([Pair(rank, each, each) for rank, each in recordings.items()])

    def against_reference(self, version: Version) -> Found | None:
        seen = self._launch(version, (self.step,), ["rank", "reference"])
        ranks, theirs = seen.ranks.get(self.step, {}), seen.reference.get(self.step, {})
        if not theirs or self.step not in seen.compared:
            return None
        if Tolerance.of(self.record).within_limits(seen.compared[self.step].comparisons):
            return None  # it did not happen again
        aliases = next(iter(theirs.values())).aliases
        failures = [replace(each, tensor=aliases.get(each.tensor or "", each.tensor)) for each in self.failures]
        return replace(self, failures=failures)._search(gaps.with_reference(ranks, theirs))

    def against_version(self, ours: Version, other: Version, onset: int | None) -> Found | None:
        """A small change is still within its limit at the step where it shows best, when the weights are yet alike."""
        steps = tuple(sorted({self.step, min(self.step, self.step if onset is None else onset)}))
        now, then = self._launch(ours, steps, ["rank"]), self._launch(other, steps, ["rank"])
        found = None
        for step in steps:
            own, theirs = now.ranks.get(step, {}), then.ranks.get(step, {})
            found = self._search([Pair(rank, own[rank], theirs[rank]) for rank in own.keys() & theirs.keys()])
            if found and found[0] is not None:
                return found
        same = all(now.digests.get(key) == then.digests.get(key) for key in now.digests if key[0] == self.step)
        return None if same and found and found[1] == AGREES else found

    def _search(self, pairs: list[Pair]) -> Found | None:
        if len(pairs) < self.record.case.world_size:
            return None
        return Search(self.record, self.failures, sorted(pairs, key=lambda pair: pair.rank)).run()

    def _launch(self, version: Version, steps: tuple[int, ...], roles: list[Role]) -> Seen:
        def done(seen: Seen) -> bool:
            recorded = len(seen.ranks.get(self.step, ())) == version.case.world_size
            return recorded and ("reference" not in roles or self.step in seen.compared)

        launch, seen = self.machine.run(replace(version.task("verified"), watched=steps), roles, Seen, done)
        if launch.failure and not done(seen):
            self.machine.save_log(LOG, f"{launch.failure.message}\n{launch.failure.log}")
        return seen
