"""The first layer that differs, from recordings of one step: each rank's, and those that they should agree with."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from suite.checks import limits
from suite.checks.common import ranks
from suite.checks.first_layer import gaps, sites
from suite.checks.first_layer.gaps import Gap, Pair
from suite.schema.record import Record
from suite.schema.verdict import Finding
from suite.trace.site import Phase, Site

__all__ = ["AGREES", "Culprit", "Pair", "Search"]

Culprit = tuple[str | None, Site]
EXCHANGE: Phase = "exchange or update"
AGREES = Site(EXCHANGE)
ALL_FINITE = Site(EXCHANGE, evidence="Every layer stays finite, so the fault is in the exchange or the update.")


@dataclass(frozen=True)
class Search:
    record: Record
    failures: list[Finding]
    """Those of the red step, the one to be explained first."""
    pairs: list[Pair]
    """If that one is of `finite`, each recording is paired with itself."""
    evaluation: bool = False
    """Training gave the same bits, so whatever differs in its calls is something that it does not use."""

    def run(self) -> Culprit | None:
        """None if the recordings cannot tell."""
        limit, named = self.limit, frozenset(each.tensor for each in self.failures if each.tensor)
        if self._check == "finite":
            found = [gap for pair in self.pairs for gap in gaps.non_finite(pair)]
        else:
            found = [gap for pair in self.pairs for gap in gaps.between(pair, named)]
            if any(pair.whole and "mp" in pair.ours.position.coordinates for pair in self.pairs):
                found = gaps.without_partial_sums(found, limit)
        if self.evaluation:
            return self._in_evaluation([gap for gap in found if gap.call.backward is None])
        if gap := gaps.onset(found, limit, self._backward_limit):
            return self._blame(gap)
        if not found or not all(pair.complete for pair in self.pairs):
            return None
        lead = self.failures[0]
        if lead.check == "loss" or (lead.check == "drift" and lead.tensor is None and lead.rank is not None):
            evidence = "Every layer's output agrees, so the fault is in the loss or its labels."
            return None, sites.outside(found[0].pair, found[0].pair.ours.calls[0], "loss", evidence)
        if lead.check == "gradients" and not any(lead.tensor in pair.ours.gradients for pair in self.pairs):
            return self._weight_gradient()  # the rank's own gradient was not seen, so its layer cannot be cleared
        return self._weight_gradient() or (None, ALL_FINITE if lead.check == "finite" else AGREES)

    def _in_evaluation(self, found: list[Gap]) -> Culprit | None:
        if gap := gaps.onset(found, self.limit, self.limit):
            layer, site = self._blame(gap)
        elif found and all(pair.complete for pair in self.pairs):
            evidence = "Every layer's output agrees, so the difference is in what is made of it."
            layer, site = None, sites.outside(found[0].pair, found[0].call, "loss", evidence)
        else:
            return None
        return layer, replace(site, evaluation=True)

    @property
    def _check(self) -> str:
        return self.failures[0].check

    @property
    def limit(self) -> float:
        return limits.FLOOR[
            next((p.ours.precision for p in self.pairs if p.ours.precision), self.record.case.precision)
        ]

    @property
    def _backward_limit(self) -> float:
        """Where arithmetic differs, a ReLU may tip the other way. That does not account for a far larger failure."""
        exact = self.record.setup.arithmetic.same and self._check != "drift"
        observed = 0.0 if exact else min(self.failures[0].observed or 0.0, 1.0)
        return max(self.limit, observed * limits.SMALLEST_SHARE)

    def _blame(self, gap: Gap) -> Culprit:
        pair, call = gap.pair, gap.call
        how = self._how(gap.error, pair)
        if gap.what == "input's gradient":
            evidence = f"The gradient that reaches it {self._fine}, and the one that it passes back {how}."
            return call.layer, sites.of(pair, call.layer, "backward", evidence, call)
        if gap.what in ("output", "buffer"):
            evidence = f"What goes into it {self._fine}, and its {gap.what} {how}."
            site = sites.of(pair, call.layer, "forward", evidence, call)
            return self._by_weights(gap, call.layer) or (call.layer, site)
        child, outer = call.layer or "the model", None if call.parent is None else pair.ours.calls[call.parent]
        subject = f"gradient that reaches {child}" if gap.backward else f"input of {child}"
        if outer is None and (gap.theirs.parent is None or self._ends_stage(gap)):
            return None, self._outside(gap, f"The {subject} {how}")
        layer = (outer or pair.theirs.calls[gap.theirs.parent or 0]).layer
        evidence = f"Its own code makes the {subject}, which {how}."
        site = sites.of(pair, layer, "backward" if gap.backward else "forward", evidence, outer)
        return self._by_weights(gap, layer) or (layer, site)

    @property
    def _fine(self) -> str:
        return "is finite" if self._check == "finite" else "agrees"

    def _how(self, error: float, pair: Pair) -> str:
        how = "holds NaN or infinity" if self._check == "finite" else gaps.differs(error)
        return f"{how} on {ranks(self.record, [pair.rank])}"

    @staticmethod
    def _ends_stage(gap: Gap) -> bool:
        outermost = [call.layer for call in gap.pair.ours.calls if call.parent is None]
        return gap.call.layer == outermost[-1 if gap.backward else 0]

    def _outside(self, gap: Gap, seen: str) -> Site:
        stage, last = gap.pair.ours.position["pp"], max(pair.ours.position["pp"] for pair in self.pairs)
        if stage != (last if gap.backward else 0) and self._ends_stage(gap):
            return Site(EXCHANGE, evidence=f"{seen}, so the fault is in the exchange between the stages.")
        if gap.backward:
            return sites.outside(gap.pair, gap.call, "loss", f"{seen}, so the fault is in the loss or its labels.")
        return sites.outside(gap.pair, gap.call, "data", f"{seen}, so the fault is in the data or what prepares it.")

    def _by_weights(self, gap: Gap, layer: str) -> Culprit | None:
        """A layer whose weights differ by about as much as its output is not at fault for how it computes."""
        pair, name = gap.pair, layer or "the model"
        error = 0.0 if gap.backward else gaps.of_weights(pair, layer)
        if not error or error * limits.ROUNDING_MARGIN < min(gap.error, 1.0):
            return None
        how = self._how(error, pair)
        if pair.ours.step == 0 and not pair.whole:
            return layer, sites.of(pair, layer, "weights", f"What it starts from {how}: another seed or initialiser?")
        evidence = f"What {name} starts the step from {how}, so the fault is in an earlier exchange or update."
        return None, Site(EXCHANGE, evidence=evidence)

    def _weight_gradient(self) -> Culprit | None:
        """Only weights that failed are looked at, since the checks have told theirs from mere rounding."""
        for weight in dict.fromkeys(each.tensor for each in self.failures if each.tensor):
            for pair in self.pairs:
                if self._check == "finite":
                    own = pair.ours.gradients.get(weight)
                    error = math.inf if own and own.non_finite else 0.0
                else:
                    error = gaps.of_gradient(self.pairs, pair, weight) or 0.0
                if error > max(self._backward_limit, self._explains(weight)):
                    layer, how = gaps.layer_of(pair, weight), self._how(error, pair)
                    evidence = f"The gradient that reaches it {self._fine}, and the one that it gives {weight} {how}."
                    return layer, sites.of(pair, layer, "backward", evidence)
        return None

    def _explains(self, weight: str) -> float:
        """The least error in a weight's own gradient that would account for its failure."""
        observed = next(each.observed for each in self.failures if each.tensor == weight)
        return min(observed or 0.0, 1.0) * limits.SMALLEST_SHARE
