"""Whether two runs have the same bits. Formats 1 and 2 hashed large tensors whole, and later ones fold them first."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from suite.schema.record import Trace

UNCOMPARED = (
    "drift could not compare digests: one run is from a release that hashed large tensors another way. "
    "Losses and summaries were compared. Run the case again to have its bits compared too."
)


def digests(one: Trace, other: Trace) -> tuple[list[str], list[str]] | None:
    """Each step's, as both made them in the same way. None if they did not."""
    if one.folded == other.folded:
        return one.digests, other.digests
    ours, theirs = (trace.unfolded if trace.folded else trace.digests for trace in (one, other))
    return (ours, theirs) if ours and theirs else None


def first_difference(new: Trace, old: Trace) -> int | None:
    """The first step at which a loss has other bits, or a tensor is known to."""
    series: list[tuple[Sequence[object], Sequence[object]]] = [digests(new, old) or ([], [])]
    series += [(new.losses.get(rank, []), losses) for rank, losses in old.losses.items()]
    pairs = (enumerate(itertools.zip_longest(ours, theirs)) for ours, theirs in series)
    steps = [step for each in pairs for step, (now, then) in each if now != then]
    return 0 if new.losses.keys() != old.losses.keys() else min(steps, default=None)


def same(new: Trace, old: Trace) -> bool:
    return digests(new, old) is not None and first_difference(new, old) is None
