"""From a run to a baseline, and what a run may borrow from one."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from suite.checks import drift, habits, memory, miniature, policy, step_time, straggler
from suite.checks.common import complete
from suite.checks.drift import bits, kinds, long_runs, packing
from suite.schema import migrations
from suite.schema.baseline import Baseline, Slowdown
from suite.schema.digits import significant
from suite.schema.record import Absence, Record, Summary
from suite.schema.verdict import Origin


def baseline(record: Record, origin: Origin, waived: Iterable[str] = ()) -> Baseline:
    record = policy.as_its_own(record)
    timed, slowdown = record.timed, None
    if len(timed.ratios) >= 2:
        estimate = step_time.paired(timed.ratios, timed.cases)
        if estimate.ratio > 1 + record.case.timing.threshold:
            slowdown = Slowdown(round(estimate.ratio, 3), timed.against)
    return Baseline(
        format=migrations.FORMAT,
        settings=record.settings,
        origin=origin,
        paddle=record.build.paddle,
        hardware=record.hardware,
        peak_memory=record.peak_memory(),
        growth=max(map(memory.growth, record.ranks)),
        step_time=round(record.fastest_step(), 6),
        launches=[round(launch.seconds, 6) for launch in timed.launches[:5]],
        lags=straggler.lags(record),
        slowdown=slowdown,
        waived=sorted(waived),
        limits=policy.of(record.case),
        forked=record.case.forks,
        lighter_by=record.lighter_by,
        repeatable=False if record.spread else record.repeatable or None,
        spread=record.spread,
        single_losses=record.single_losses,
        habits=list(habits.found(record)),
        trace=record.trace,
        reach=replace(reach, text="") if (reach := miniature.reach(record)) and reach.miniature else None,
        miniature=_of_miniature(record.miniature) if record.miniature and complete(record.miniature) else None,
    )


def _of_miniature(small: Record) -> Baseline:
    """Only `drift` reads it."""
    found = baseline(small, Origin("run", "the miniature"))
    return replace(found, settings=small.settings | {"steps": small.case.steps}, lags=[], limits={}, habits=[])


def absence(settings: dict[str, Any], known: Iterable[tuple[str, dict[str, Any]]]) -> Absence:
    """Name the nearest of the known baselines, and the keys in which it differs."""

    def remoteness(entry: tuple[str, dict[str, Any]]) -> tuple[bool, bool, int]:
        other = entry[1]
        model, strategy = (other.get(key) != settings[key] for key in ("model.name", "strategy.name"))
        return model, strategy, len(drift.differing(settings, other))

    nearest = min((entry for entry in known if entry[1] != settings), key=remoteness, default=None)
    if nearest is None:
        return Absence()
    name, other = nearest
    return Absence(f"no baseline matches; the nearest is {name}: {', '.join(drift.differing(settings, other))}")


def borrowed(record: Record, baseline: Baseline | None) -> Record | None:
    """The record with what the baseline's perturbed runs measured, if that is all that its own would measure."""
    if baseline is None or baseline.settings != record.settings:
        return None
    ours, steps = record.trace, record.case.detailed_steps
    measured = baseline.single_losses and len(baseline.trace.loss_envelope) == steps
    if not measured or not bits.same(long_runs.cut(ours, steps), long_runs.cut(baseline.trace, steps)):
        return None
    theirs = packing.unpack(baseline, ours).summaries
    summaries: dict[str, list[Summary]] = {}
    for label, rows in ours.summaries.items():
        if kinds.split(label)[0] in kinds.BESIDE_TRAINING:  # no perturbed run measures these
            summaries[label] = rows
            continue
        envelopes = {each.step: each.envelope for each in theirs.get(label, [])}
        if any(each.step not in envelopes for each in rows):
            return None
        summaries[label] = [each._replace(envelope=significant(envelopes[each.step], 2)) for each in rows]
    trace = replace(ours, loss_envelope=baseline.trace.loss_envelope, summaries=summaries)
    return replace(record, trace=trace, single_losses=baseline.single_losses)
