"""The reference for a script."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from suite.messages import Compared
from suite.record import BEFORE_TRAINING, Effect, Note
from suite.reference import exchange
from suite.reference.base import Bench
from suite.trace.arrays import summarised
from suite.trace.kinds import Kind
from suite.trace.steps import Snapshot


class OwnReference:
    def __init__(self, bench: Bench) -> None:
        self._bench = bench

    def compare(self, trace: Iterable[Snapshot]) -> Iterator[Compared]:
        bench = self._bench
        bench.note(Note(Effect.SKIPS, "a script cannot be replayed by the reference", ("loss", "gradients", "buffers")))
        for now in trace:
            if now.step is not None and now.step != BEFORE_TRAINING:
                gradients = now.named(Kind.GRADIENT)
                quiet = exchange.quiet(gradients, bench.tolerance)
                comparisons = [*exchange.reduction(now, quiet, bench.tolerance), *exchange.updates(now)]
                wanted = summarised(now.step, bench.case.verified_steps - 1)
                summaries = exchange.summaries(now, gradients, quiet) if wanted else {}
                yield Compared(now.step, comparisons, summaries, now.received)
