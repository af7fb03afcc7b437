"""The few tensors of a script that rounding moves by more than their limit.

A gradient whose terms cancel keeps their rounding, and Adam takes whole steps on elements that hold nothing else. A
launch of the baseline's code that only rounds differently shows which tensors those are. All others keep their limits.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from suite.checks import limits
from suite.checks.drift import differences, kinds
from suite.checks.drift.differences import MARGIN, Allowance, Difference
from suite.schema.digits import significant
from suite.schema.record import Strays, Trace

LEAST_SHARE = 0.5
"""Of its limit, by which the perturbed run must move one of a weight's tensors. Signal moves by a tenth or so."""


def of(perturbed: Trace, plain: Trace, precision: str) -> Strays:
    """Only up to the step at which a ReLU tips the other way: that moves tensors which do carry signal."""
    allowance, found = Allowance(plain, precision), defaultdict[str, dict[int, float]](dict)
    compared = [
        *differences.printed(perturbed, plain, allowance),
        *differences.summaries(perturbed, plain, allowance, {}),
    ]
    parted = min((each.step for each in _beyond_noise(compared, plain, 1)), default=math.inf)
    compared = [each for each in compared if each.step < parted and each.excess < math.inf]
    noisy = {each.name for each in compared if each.excess > LEAST_SHARE}
    for each in compared:
        if each.name in noisy and MARGIN * each.excess > 1:
            found[_label(each)][each.step] = significant(_apart(each), 2)
    return dict(found)


def allowed(difference: Difference, noise: Strays | None, onset: int) -> Difference:
    """With room for its tensor's noise, which does not shrink when the tensor does. Equal training has made none."""
    so_far = [apart for step, apart in (noise or {}).get(_label(difference), {}).items() if step <= difference.step]
    if difference.step < onset or not (so_far and difference.limit and _size(difference)):
        return difference
    return replace(difference, limit=max(difference.limit, MARGIN * max(so_far) / _size(difference)))


def may_explain(compared: Sequence[Difference], old: Trace) -> bool:
    """Whether it is worth a launch to measure the noise."""
    failures = [each for each in compared if each.excess > 1]
    certain = any(each.kind in ("loss", kinds.RATE) or each.observed is None for each in failures)
    return bool(failures) and not certain and not any(_beyond_noise(failures, old, MARGIN))


def presence(new: Trace, old: Trace, tolerance: limits.Tolerance) -> Iterator[Difference]:
    """Gradients that one side left out as nothing but rounding, and that are far more than that on the other."""
    for there, absent in (new, old), (old, new):
        largest, elsewhere = _largest(there), _largest(absent)
        for label, rows in there.summaries.items():
            (kind, name), kept = kinds.split(label), {each.step for each in absent.summaries.get(label, [])}
            for each in rows if kind == "gradient" else ():
                bound = MARGIN * tolerance.noise_beside(max(largest[each.step], elsewhere.get(each.step, math.inf)))
                if each.step not in kept and each.norm > bound:
                    yield Difference(kind, name, each.step, "new" if there is new else "gone")
                    break


def _beyond_noise(compared: Sequence[Difference], old: Trace, margin: float) -> Iterator[Difference]:
    """Gradients that moved by more than the step's largest may."""
    largest = _largest(old)
    gradients = (each for each in compared if each.kind == "gradient" and each.limit)
    return (each for each in gradients if not _apart(each) <= margin * (each.limit or 0.0) * largest[each.step])


def _largest(trace: Trace) -> dict[int, float]:
    """The norm of each step's largest gradient."""
    found: dict[int, float] = {}
    for label, rows in trace.summaries.items():
        for each in rows if kinds.split(label)[0] == "gradient" else ():
            found[each.step] = max(found.get(each.step, 0.0), each.norm)
    return found


def _label(difference: Difference) -> str:
    return f"{difference.kind} {difference.name}"


def _size(difference: Difference) -> float:
    return max(abs(difference.now), abs(difference.then))


def _apart(difference: Difference) -> float:
    return (difference.observed or 0.0) * _size(difference)
