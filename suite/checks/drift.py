"""Did the numbers change? Identical, rounding only, or changed."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from suite import limits
from suite.baseline import Absence, Baseline
from suite.checks.common import complete, thinned
from suite.record import Record, Summary, Trace
from suite.verdict import Finding

MARGIN = 10
"""How many times farther than the baseline's twin a run may stray."""
GROWTH, WIDEST = 2, 0.05
"""With no twin, as for a script: the floor doubles at each step, up to this."""


def check(record: Record, baseline: Baseline | None, absence: Absence = Absence()) -> list[Finding]:
    if not complete(record):
        return [Finding("drift", "skipped", "the run did not finish, and shared steps alone prove nothing")]
    if baseline is None:
        return [Finding("drift", "skipped", absence.why, brief="new" if absence.new else "no baseline")]
    name = baseline.origin.name
    if differences := differing(record.settings, baseline.settings):
        return [_changed(f"changed: settings differ from {name}: {', '.join(differences)}")]
    new, old = record.trace, baseline.trace
    if len(old.digests) == record.case.steps and (new.digests, new.losses) == (old.digests, old.losses):
        return [Finding("drift", "pass", f"identical to {name}", observed=0.0, brief="identical")]

    floors = floors_of(record, old)
    measured = sorted([*_losses(new, old, floors), *_summaries(record, old, floors)], key=_excess, reverse=True)
    if measured and _excess(measured[0]) <= 1:
        return [replace(measured[0], status="pass", message=f"rounding only, against {name}", brief="rounding only")]
    if record.repeatable is False:
        message = "it differs from itself between runs, so the change is not to blame"
        return [Finding("drift", "inconclusive", message, brief="not repeatable")]
    failures = [replace(each, message=f"changed from {name}: {each.message}") for each in measured if _excess(each) > 1]
    return thinned(failures) or [_changed(f"changed from {name}: the digests differ")]


def _changed(message: str, step: int | None = None, **place: Any) -> Finding:
    return Finding("drift", "fail", message, step, brief="changed", **place)


def differing(new: dict[str, object], old: dict[str, object]) -> list[str]:
    keys = sorted(key for key in new.keys() | old.keys() if new.get(key) != old.get(key))
    return [f"{key} is {new.get(key, 'unset')}, was {old.get(key, 'unset')}" for key in keys]


def _excess(finding: Finding) -> float:
    if finding.observed is None or not finding.limit or math.isnan(finding.observed):
        return math.inf
    return finding.observed / finding.limit


def floors_of(record: Record, old: Trace) -> list[float]:
    """The relative distance allowed at each step before any envelope is added."""
    floor, growth = limits.FLOOR[record.case.precision], 1 if old.loss_envelope else GROWTH
    return [max(floor, min(WIDEST, floor * growth ** min(step, 64))) for step in range(record.case.steps)]


def loss_limits(old: Trace, rank: int, floors: list[float]) -> list[float]:
    """How far a rank's loss may lie from the baseline's at each step."""
    widest, allowed = 0.0, []
    for step, (loss, floor) in enumerate(zip(old.losses[rank], floors, strict=False)):
        widest = max([widest, *old.loss_envelope[step : step + 1]])
        allowed.append(floor * max(abs(loss), limits.SMALL_LOSS) + MARGIN * widest)
    return allowed


def _losses(new: Trace, old: Trace, floors: list[float]) -> Iterator[Finding]:
    for rank in sorted(new.losses.keys() | old.losses.keys()):
        ours, theirs = new.losses.get(rank, []), old.losses.get(rank, [])
        if len(ours) != len(theirs):
            yield _changed(f"rank {rank} has {len(ours)} losses, and had {len(theirs)}", 0, rank=rank)
            continue
        for step, (now, then, limit) in enumerate(zip(ours, theirs, loss_limits(old, rank, floors), strict=False)):
            message = f"the loss on rank {rank} is {now:.8g}, and was {then:.8g}"
            yield _changed(message, step, rank=rank, observed=abs(now - then), limit=limit)


def _summaries(record: Record, old: Trace, floors: list[float]) -> Iterator[Finding]:
    """A norm is held to its own tensor's envelope, and a direction to the widest among tensors of its kind.

    Under Adam, one element near zero can turn a small tensor's update, which a single twin rarely shows.
    """
    new = record.trace
    pooled: defaultdict[str, list[Summary]] = defaultdict(list)
    for label, summaries in old.summaries.items():
        pooled[label.partition(" ")[0]] += summaries
    steps = {summary.step for summaries in old.summaries.values() for summary in summaries}
    widest = {(kind, step): _envelope(summaries, step) for kind, summaries in pooled.items() for step in steps}
    noise = {comparison.tensor for comparison in record.comparisons if comparison.noise is not None}
    for label, summaries in old.summaries.items():
        kind, _, tensor = label.partition(" ")
        if new.summaries and label not in new.summaries and tensor not in noise:
            yield _changed(f"the {kind} of {tensor} is gone", 0, tensor=tensor)
        ours = {summary.step: summary for summary in new.summaries.get(label, [])}
        for then in summaries:
            if (now := ours.get(then.step)) is None or not (scale := max(abs(then.norm), abs(now.norm))):
                continue
            # A move is the difference of two rounded weights, so it is far less exact than they are.
            floor = floors[then.step] * (10 if kind == "update" else 1)
            message = f"the {kind} of {tensor} has norm {now.norm:.6g}, and had {then.norm:.6g}"
            limit = floor + MARGIN * _envelope(summaries, then.step)
            yield _changed(message, then.step, tensor=tensor, observed=abs(now.norm - then.norm) / scale, limit=limit)
            turned = math.hypot(now.first - then.first, now.second - then.second) / math.sqrt(2) / scale
            message = f"the {kind} of {tensor} lies {turned:.1e} of its norm from where it was"
            limit = floor + MARGIN * widest[kind, then.step]
            yield _changed(message, then.step, tensor=tensor, observed=turned, limit=limit)


def _envelope(summaries: list[Summary], step: int) -> float:
    return max((summary.envelope for summary in summaries if summary.step <= step), default=0.0)
