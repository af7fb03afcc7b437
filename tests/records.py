"""Hand-built records, for testing checks with numbers alone."""

import functools
from dataclasses import replace

from suite.checks import baselines
from suite.config import tree
from suite.config.composer import Composer
from suite.schema.record import Build, Comparison, Rank, Record, Setup, Step, Summary, Trace
from suite.schema.verdict import Origin
from suite.trace.mesh import Position
from tests.support import REPOSITORY

STEPS = 10
MIB = 2**20


@functools.cache
def composed(*overrides):
    return Composer(tree.working(REPOSITORY)).case(["device=cpu", *overrides])[0]


def step(number, rank):
    samples = tuple(range(number * 8 + rank, number * 8 + 8, 2))
    return Step(number, 0.01, {}, 2.0 - number / 10, 4, samples, f"fed{samples}", 300 * MIB, 100 * MIB, own=0.008)


def comparison(check, number=0, **changes):
    kind = {"gradients": "gradient", "buffers": "buffer"}.get(check, check)
    return replace(Comparison(check, number, 1, kind, None if check == "loss" else "w", 0.0, 1.0), **changes)


def healthy(*overrides, **changes):
    """Two ranks, ten steps, and nothing wrong."""
    case = composed(*overrides)
    ranks = [
        Rank(Position(rank, {"dp": rank}), [step(n, rank) for n in range(STEPS)], finished=True) for rank in range(2)
    ]
    trace = Trace(
        digests=[f"digest{n}" for n in range(STEPS)],
        losses={number: [each.loss for each in rank.steps] for number, rank in enumerate(ranks)},
        loss_envelope=[1e-7] * STEPS,
        summaries={"gradient w": [Summary(n, 1.0, 0.5, -0.5, 1e-6) for n in range(STEPS)]},
    )
    comparisons = [comparison(check, n) for n in range(STEPS) for check in ("loss", "gradients", "buffers", "update")]
    build = Build("3.3.1", "3.11.7", "a processor", 4)
    record = Record(case, build, Setup(), case.numerics(), ranks, None, comparisons, STEPS, replicated=1, trace=trace)
    return replace(record, **changes)


def with_step(record, rank, number, **changes):
    return with_steps(record, rank, lambda each: changes if each.step == number else {})


def with_steps(record, rank, changes_for):
    ranks = list(record.ranks)
    ranks[rank] = replace(ranks[rank], steps=[replace(each, **changes_for(each)) for each in ranks[rank].steps])
    return replace(record, ranks=ranks)


def with_comparison(record, *arguments, **changes):
    return replace(record, comparisons=[*record.comparisons, comparison(*arguments, **changes)])


def baseline_of(record, **changes):
    return replace(baselines.baseline(record, Origin("run", "the baseline")), **changes)
