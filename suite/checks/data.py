"""Did each rank read its own share of the data?"""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from collections.abc import Iterator

from suite.checks.common import count, ranks, thinned
from suite.checks.limits import Tolerance
from suite.schema.record import Record, Step
from suite.schema.verdict import Finding

LEAST_SAMPLES = 4


def check(record: Record) -> list[Finding]:
    steps = record.by_step()
    if not steps:
        return [Finding("data", "skipped", "no step was completed")]
    leaders, script = record.leaders(), record.setup.traits.script
    # Between steps on their own samples, ranks may rightly be fed the same, as a GAN's generator is its noise.
    indexed = any(step.samples for by_rank in steps for step in by_rank)
    always = all(len({by_rank[rank].inputs for rank in leaders.values()}) < len(leaders) for by_rank in steps)
    faults = functools.partial(_of_script, by_inputs=always or not indexed) if script else _of_suite
    failures = [finding for by_rank in steps for finding in faults(record, by_rank, leaders)]
    if failures := _throughout_an_epoch(record, failures) if record.setup.shortening else failures:
        return thinned(failures)
    if len(leaders) == 1 and script:
        return [Finding("data", "pass", "there is one shard")]
    if script:
        return [Finding("data", "pass", f"the ranks' {'samples' if steps[0][0].samples else 'inputs'} differ")]
    return [Finding("data", "pass", "the shards are disjoint and make up the global batch")]


def _throughout_an_epoch(record: Record, failures: list[Finding]) -> list[Finding]:
    """In a short epoch, padding or chance may well give two ranks the same batch."""
    first, failing = record.ranks[0], {each.step for each in failures}
    edges = [*(first.course.starts or [0]), len(record.by_step())]
    for epoch in (first.steps[start:end] for start, end in itertools.pairwise(edges)):
        telling = len(epoch) > 1 and sum(len(step.samples or range(2)) for step in epoch) >= LEAST_SAMPLES
        if telling and all(step.step in failing for step in epoch):
            return [each for each in failures if (each.step or 0) >= epoch[0].step]
    return []


def _same_samples(step: int, rank: int, other: int) -> Finding:
    message = f"rank {rank} read the same samples as rank {other}: no distributed sampler?"
    return Finding("data", "fail", message, step, rank)


def _other_data(record: Record, step: int, rank: int, leader: int) -> Finding:
    message = f"{ranks(record, [rank])} was fed other data than rank {leader}, with which it shares a model"
    return Finding("data", "fail", message, step, rank)


def _of_suite(record: Record, by_rank: list[Step], leaders: dict[int, int]) -> Iterator[Finding]:
    number = by_rank[0].step
    for rank, step in enumerate(by_rank):
        if step.inputs != by_rank[leader := leaders[record.ranks[rank].position.shard]].inputs:
            yield _other_data(record, number, rank, leader)
    seen: dict[int, int] = {}
    for rank in leaders.values():
        if others := {seen.setdefault(sample, rank) for sample in by_rank[rank].samples or ()} - {rank}:
            yield _same_samples(number, rank, min(others))
            return
    read = Counter(sample for rank in leaders.values() for sample in by_rank[rank].samples or ())
    size = record.setup.traits.batch_size or record.case.batch_size
    if read != Counter(range(number * size, (number + 1) * size)):
        message = f"the ranks read {count(sum(read.values()), 'sample')} that are not the global batch of {size}"
        yield Finding("data", "fail", message, number)


def _of_script(record: Record, by_rank: list[Step], leaders: dict[int, int], by_inputs: bool) -> Iterator[Finding]:
    """By the sampler's indices where they are known, since ranks may augment the same samples differently."""
    number, seen = by_rank[0].step, dict[object, int]()
    for rank in leaders.values():
        step = by_rank[rank]
        signs = [*([step.inputs] if by_inputs else []), *([(step.data_set, step.samples)] if step.samples else [])]
        if others := {seen.setdefault(sign, rank) for sign in signs} - {rank}:
            yield _same_samples(number, rank, min(others))
            return
    for rank, step in enumerate(by_rank):
        first = by_rank[leader := leaders[record.ranks[rank].position.shard]]
        if step.samples and first.samples and step.samples != first.samples and _matters(record, number):
            yield _other_data(record, number, rank, leader)


def _matters(record: Record, step: int) -> bool:
    """A rank may read what it never uses: fleet broadcasts inputs, and a middle stage needs none."""
    repeated = (each for each in record.comparisons if each.step == step and each.check in ("loss", "gradients"))
    return not Tolerance.of(record).within_limits(repeated)
