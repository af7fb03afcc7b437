"""Whether two runs have the same bits."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from suite.checks.drift import kinds
from suite.schema.record import Trace


def comparable(one: Trace, other: Trace) -> bool:
    return one.hashing == other.hashing


def first_difference(new: Trace, old: Trace) -> int | None:
    """The first step at which a loss has other bits, or a tensor is known to."""
    shared = min(len(new.digests), len(old.digests)) or None  # a long run has them only for its verified steps
    series: list[tuple[Sequence[object], Sequence[object]]] = [(new.digests[:shared], old.digests[:shared])]
    series *= comparable(new, old)
    series += [(new.losses.get(rank, []), losses) for rank, losses in old.losses.items()]
    pairs = (enumerate(itertools.zip_longest(ours, theirs)) for ours, theirs in series)
    steps = [step for each in pairs for step, (now, then) in each if now != then]
    return 0 if new.losses.keys() != old.losses.keys() else min(steps, default=None)


def same(new: Trace, old: Trace) -> bool:
    return comparable(new, old) and first_difference(new, old) is None


def undigested(trace: Trace) -> dict[str, str]:
    """An evaluation can vary while training repeats itself. As text, in which NaN equals NaN."""
    beside = (label for label in trace.summaries if kinds.split(label)[0] in kinds.BESIDE_TRAINING)
    printed = {f"printed {each.name} {each.step}": repr(each.value) for each in trace.printed}
    return {label: repr(trace.summaries[label]) for label in beside} | printed
