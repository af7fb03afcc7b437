"""Hand-built traces of twenty steps, and ways to change them."""

import math
from dataclasses import dataclass, field, replace

from suite.checks import drift
from suite.checks.drift import kinds
from suite.schema.record import Summary, Trace
from tests.records import baseline_of, healthy, step

LAST = 19
SUMMARISED = 0, 1, 2, 4, 8, 16, LAST


@dataclass(frozen=True)
class Run:
    perturbed_run: bool = False
    """Whether it has an envelope, which then doubles at each step."""
    digests: tuple = tuple(f"digest{n}" for n in range(LAST + 1))
    losses: tuple = tuple(2 - n / 20 for n in range(LAST + 1))
    summaries: dict = field(default_factory=dict)
    unwatched: tuple = ()

    def __post_init__(self):
        if not self.summaries:
            self.summaries.update(self._rows([f"{kind} {name}" for kind in ("gradient", "update") for name in "abc"]))

    def _rows(self, labels, steps=SUMMARISED):
        def row(label, n):
            if label.startswith(("metric", "learning rate")):
                return Summary(n, 0.5, 0.5 * kinds.FIRST_SIGN, 0.5, 0.0)
            return Summary(n, 1.0 + n, 0.7, -0.4, 1e-7 * 2**n * self.perturbed_run)

        return {label: [row(label, n) for n in steps] for label in labels}

    def with_(self, *labels, steps=SUMMARISED):
        return replace(self, summaries=self.summaries | self._rows(labels, steps))

    def other_bits(self, start):
        return replace(self, digests=(*self.digests[:start], *["other"] * (LAST + 1 - start)))

    def changed(self, prefix, change):
        chosen = {label: list(map(change, rows)) for label, rows in self.summaries.items() if label.startswith(prefix)}
        return replace(self, summaries=self.summaries | chosen)

    def scaled(self, prefix, factor, start=0, other_bits=None):
        """`factor` may be a function of the step."""

        def at(n):
            return 1 if n < start else factor(n) if callable(factor) else factor

        def change(each):
            by = at(each.step)
            return each._replace(norm=each.norm * abs(by), first=each.first * by, second=each.second * by)

        run = self.changed(prefix, change)
        if prefix == "loss":
            run = replace(run, losses=tuple(loss * at(n) for n, loss in enumerate(self.losses)))
        return run if other_bits is None else run.other_bits(other_bits)

    def rounded(self, start=0, growth=1.0):
        run = self
        for prefix in "loss", "gradient", "update":
            run = run.scaled(prefix, lambda n: 1 + 1e-7 * math.pow(growth, n - start), start, other_bits=start)
        return run

    def trace(self):
        envelope = [1e-7 * 2**n for n in range(LAST + 1)] if self.perturbed_run else []
        losses = {rank: list(self.losses) for rank in range(2)}
        return Trace(list(self.digests), losses, envelope, self.summaries, unwatched=list(self.unwatched))

    def record(self, **changes):
        record = healthy(f"steps={LAST + 1}")
        ranks = [replace(rank, steps=[step(n, r) for n in range(LAST + 1)]) for r, rank in enumerate(record.ranks)]
        return replace(record, ranks=ranks, trace=self.trace(), **changes)


def verdict(new, old):
    return drift.check(new.record(), baseline_of(old.record()))[0]


def warned(new, old):
    return drift.uncompared(new.record(), baseline_of(old.record()))
