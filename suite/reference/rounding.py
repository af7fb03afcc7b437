"""How far rounding alone moves a step. A run that misses the floors is held against equally right repetitions.

A ReLU or a pooling window within rounding of its kink may tip either way, and moves whole gradients by a per cent.
Nudged weights tip it too. A repetition that meets the run clears it, and the others measure the rounding.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from suite.reference.expected import Expected
from suite.schema.record import Comparison
from suite.trace.arrays import distance, norm
from suite.trace.formats import EPSILON, HALF

if TYPE_CHECKING:
    from suite.checks.limits import Tolerance

NUDGE = 8
"""In units of the last place: a few times what a reordered sum does."""
GONE = 1e-3
"""A gradient that shrinks to this share of itself in float64 was nothing but rounding."""
UNSTEADY = 0.1
"""A small tensor that a nudge moves by this share of itself is nothing but rounding too."""
NoiseBounds = dict[str, float]
"""The gradients whose true value is zero, each with the size of what rounding may leave in it."""
Against = Callable[[Expected, NoiseBounds], list[Comparison]]
"""Measures the run against a repetition."""


@dataclass(frozen=True)
class Again:
    """The ways in which a back end can take a step again, so that only its rounding differs."""

    nudged: Callable[[int, float], Expected | None]
    """From weights that were moved by noise of this seed and size. None if that cannot be done."""
    seeds: int
    """How many nudges it can afford, each with its mirror image."""
    wide: Callable[[], Expected] | None = None
    """In float64."""
    rescaled: Callable[[], Expected] | None = None
    """At another loss scale, which rounds the backward pass anew and tips no kink."""
    alike: bool = False
    """It takes the run's operations in the run's order, so only a kink can part them far."""
    exact: bool = False
    """It repeats the run's own arithmetic, so rounding excuses nothing."""


class Rounding:
    """Serves one run, and remembers which of its gradients are only rounding."""

    def __init__(self, loss_factor: float = 1.0) -> None:
        self._loss_factor, self._is_noise = loss_factor, dict[str, bool]()

    def search(self, plain: Expected, against: Against, again: Again, tolerance: Tolerance) -> list[Comparison]:
        """The run against a repetition that it meets, or else against `plain`, with the rounding that was seen."""
        half = tolerance.precision in HALF
        wide = {each.dtype.name for each in plain.gradients.values()} == {"float64"}  # whatever its limits are
        size = EPSILON["fp64" if wide and not half else tolerance.precision] * (1 if half else NUDGE)
        noise, found = self._first_look(plain, against, again, tolerance, size)
        if again.exact or tolerance.within_floors(found):
            return found

        # Where large terms cancel, rounding can be most of a gradient. Without float64, one nudge must show that.
        if not (again.wide or again.alike or tolerance.may_be_a_kink(found)) and (probe := again.nudged(0, size)):
            found = _widened(found, plain, probe, tolerance)
        # With many units, or in half precision, some always sit on a kink, and no nudge lands on the run's.
        may_land = not again.wide or (again.seeds > 1 and not half)
        if may_land and tolerance.may_be_a_kink(found):
            for seed, sign in itertools.product(range(again.seeds), (1, -1)):
                if (probe := again.nudged(seed, sign * size)) is None:
                    break
                if tolerance.within_floors(other := against(probe, noise)):
                    return other
                if not again.wide:
                    found = _widened(found, plain, probe, tolerance)
                    if half and tolerance.within_limits(found):
                        break
        if half and again.rescaled:
            found = _widened(found, plain, again.rescaled(), tolerance)
        if not again.wide or tolerance.precision == "fp64" or (half and tolerance.within_limits(found)):
            return found
        found = _widened(found, plain, again.wide(), tolerance)
        for seed in range(0 if may_land else again.seeds):  # float64 tips other kinks than the run did
            if tolerance.within_limits(found) or (half and not tolerance.may_be_a_kink(found)):
                break
            for probe in filter(None, (again.nudged(seed, sign * size) for sign in (1, -1))):
                found = _widened(found, plain, probe, tolerance)
        return found

    def _first_look(
        self, plain: Expected, against: Against, again: Again, tolerance: Tolerance, nudge: float
    ) -> tuple[NoiseBounds, list[Comparison]]:
        """A gradient that is merely small survives a nudge of the weights. One that is only rounding does not."""
        half, norms = tolerance.precision in HALF, {name: norm(each) for name, each in plain.gradients.items()}
        small = self._small(norms, tolerance)
        zero = {name for name in small if again.wide and not norms[name]}
        unknown = small.keys() - self._is_noise.keys() - zero

        def looked(suspects: set[str]) -> tuple[NoiseBounds, list[Comparison]]:
            noise = {name: bound for name, bound in small.items() if name in suspects or self._is_noise.get(name)}
            return noise, against(plain, noise)

        if unknown and not again.wide:  # a script is taken again only where that may clear the run
            if tolerance.within_floors((first := looked(zero))[1]):
                return first
            if not tolerance.may_be_a_kink((first := looked(unknown))[1]) or not again.nudged(0, nudge):
                return first
        if unknown and half and again.wide:  # there a nudge moves small gradients too
            wide = plain.gradients | again.wide().gradients
            self._is_noise |= {name: norm(wide[name]) < GONE * norms[name] for name in unknown}
        elif unknown and (probe := again.nudged(0, nudge)):
            for name in unknown & probe.gradients.keys():
                moved = distance(probe.gradients[name], plain.gradients[name])
                self._is_noise[name] = moved >= (0.5 if half else UNSTEADY) * norms[name]
        return looked(zero)

    def _small(self, norms: dict[str, float], tolerance: Tolerance) -> NoiseBounds:
        """The gradients that are small enough to be only rounding, each with how far that could move it."""
        largest = max(norms.values(), default=0.0)
        finite = all(map(math.isfinite, norms.values()))
        least = tolerance.noise_beside(max(self._loss_factor, largest)) if finite else 0.0
        in_half = {name: size for name, size in norms.items() if tolerance.may_be_half_noise(size, largest)}
        found = {name: least for name, size in norms.items() if size <= least}
        return found | {name: max(least, tolerance.noise_from(size)) for name, size in in_half.items()}


def _widened(comparisons: list[Comparison], plain: Expected, other: Expected, tolerance: Tolerance) -> list[Comparison]:
    """Attach the reference's distance from another repetition that differs only in rounding, if the largest so far."""
    pairs = zip([plain.mean_loss, *plain.losses], [other.mean_loss, *other.losses], strict=True)
    of_loss = max(abs(first - second) for first, second in pairs)
    found = []
    for comparison in comparisons:
        name, noise = comparison.tensor or "", comparison.noise
        if comparison.check == "loss":
            rounding = of_loss
        elif comparison.check == "buffers":
            rounding = max(distance(a[name], b[name]) for a, b in zip(plain.buffers, other.buffers, strict=True))
            # Such as the running mean of what another norm has centred.
            if UNSTEADY * comparison.norm <= rounding and comparison.norm <= tolerance.noise_beside(1.0):
                noise = max(noise or 0.0, tolerance.noise_from(rounding))
        elif name in plain.gradients and name in other.gradients:
            rounding = distance(plain.gradients[name], other.gradients[name])
            if norm(other.gradients[name]) < GONE * rounding:
                noise = max(noise or 0.0, tolerance.noise_from(rounding))
        else:
            rounding = 0.0
        found.append(replace(comparison, rounding=max(comparison.rounding, rounding), noise=noise))
    return found
