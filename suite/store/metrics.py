"""The metrics and tags that a case's run carries. Their names are part of the public interface."""

from __future__ import annotations

import re
import statistics
from collections import Counter
from collections.abc import Iterator

from suite.checks import charted, evaluation, limits
from suite.schema.baseline import Baseline
from suite.schema.record import Record
from suite.schema.verdict import CaseVerdict
from suite.vcs.repository import Provenance

MetricValue = tuple[str, float, int]
"""Name, value and step."""


def by_step(record: Record, verdict: CaseVerdict, baseline: Baseline | None) -> Iterator[MetricValue]:
    yield from _ranks(record)
    yield from _results(record, "")
    yield from _results(record.miniature, "miniature/") if record.miniature else ()
    yield from (("loss", loss, step) for step, loss in enumerate(record.mean_losses()))
    batch_size = record.setup.traits.batch_size or record.case.batch_size
    for by_rank, seconds in zip(record.by_step(), record.step_times(), strict=True):
        step = by_rank[0].step
        yield "step_time", seconds, step
        if by_rank[0].samples is not None and not record.setup.traits.script:  # whose batch size is its own
            yield "throughput", batch_size / seconds, step
        for name in {name for each in by_rank for name in each.metrics}:
            yield name, statistics.fmean(each.metrics[name] for each in by_rank if name in each.metrics), step
    for check in dict.fromkeys(finding.check for finding in verdict.findings if finding.status == "fail"):
        for step, worst in charted.worst_by_step(charted.measured(check, record, baseline)).items():
            yield f"step_error/{check}", worst.error, step
            yield f"step_limit/{check}", worst.limit, step


def of_baseline(baseline: Baseline, prefix: str = "") -> Iterator[MetricValue]:
    """For a baseline that has no run of its own in the store."""
    for rank, losses in baseline.trace.losses.items():
        yield from ((f"{prefix}rank{rank}/loss", loss, step) for step, loss in enumerate(losses))
    if curve := baseline.trace.curve:
        yield from ((f"{prefix}loss", loss, block * curve.width) for block, loss in enumerate(curve.losses))


def once(record: Record, verdict: CaseVerdict) -> Iterator[MetricValue]:
    peaks = {n: step.peak for n, rank in enumerate(record.ranks) for step in [*rank.steps, *rank.later] if step.peak}
    yield from ((f"rank{n}/peak_memory", peak, 0) for n, peak in peaks.items())
    yield from ((name, value, 0) for name, value in _summary(record, verdict).items() if value is not None)


def step_ends(record: Record) -> dict[int, float]:
    """When each step's last rank finished it."""
    steps = (step for rank in record.ranks for step in rank.steps)
    return dict(sorted((step.step, step.started + step.seconds) for step in steps if step.started is not None))


def _ranks(record: Record) -> Iterator[MetricValue]:
    for number, rank in enumerate(record.ranks):
        for step in rank.steps:
            values = {"loss": step.loss, "step_time": step.seconds} | step.metrics
            values |= {f"{phase}_time": seconds for phase, seconds in step.phases.items()}
            yield from ((f"rank{number}/{name}", v, step.step) for name, v in values.items() if v is not None)


def _results(record: Record, prefix: str) -> Iterator[MetricValue]:
    for evaluated, results in evaluation.results(record):
        names = Counter[str]()
        for each in results:
            names[name := re.sub(r"\W+", "_", each.first.name) or "result"] += 1
            name += f"_{names[name]}" if names[name] > 1 else ""
            yield f"{prefix}evaluation/{name}", each.first.value, evaluated.step
            yield f"{prefix}alone/{name}", each.alone.value, evaluated.step


def _summary(record: Record, verdict: CaseVerdict) -> dict[str, float | None]:
    worst: dict[str, float | None] = {}
    for comparison in record.comparisons:
        name = f"error/{comparison.check}"
        worst[name] = max(worst.get(name) or 0.0, 0.0 if limits.is_noise(comparison) else limits.error(comparison))
    drift, timing = verdict.finding("drift"), verdict.finding("step_time")
    times, launches = record.step_times(), [launch.seconds for launch in record.timed.launches]
    for name in ("epochs", "evaluations", "saves") if verdict.followed else ():
        worst[f"followed/{name}"] = getattr(verdict.followed, name)
    return worst | {
        "error/drift": drift.observed if drift else None,
        "peak_memory": record.peak_memory() or None,
        "loss_gap": verdict.loss_gap,
        "median_step_time": statistics.median(times[1:] or times) if times else None,
        "timed_step_time": statistics.median(launches) if launches else None,
        "step_time_ratio": timing.observed if timing else None,
    }


def tags(record: Record, shared_store: bool) -> dict[str, str]:
    tree = record.case.tree
    provenance = Provenance(tree.commit or "", tree.remote, tree.root, tree.dirty, shared_store)
    return provenance.tags("suite.") | {
        "mlflow.source.git.commit": provenance.commit,
        "suite.paired_with": record.timed.against or "",
        "suite.key": record.key,
        "suite.dirty": str(tree.dirty).lower(),
        "suite.paddle": record.build.paddle,
        "suite.hardware": record.hardware,
        "suite.shims": " ".join(record.setup.shims) or "none",
        "suite.fault": record.case.fault.name if record.case.fault else "none",
    }
