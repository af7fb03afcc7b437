"""Where a series over commits moves: in one step, or in a creep that no single commit would trip."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import ruptures
from numpy.typing import NDArray
from scipy import ndimage

Signal = NDArray[np.float64]

PENALTY = 4.0
"""What a change point must explain, in units of the noise's variance times the log of the length."""
FEW = 12
"""The noise of a short series is poorly known, so the penalty grows by 1 + FEW / length."""
RAMP_PENALTY = 6.0
"""In variances: by how much a ramp must fit better than one step, and may fit worse than several."""
SPIKE = 3.5
"""In standard deviations."""
LEAST_NOISE = 0.1
"""As a share of the smallest change that is reported."""
FEWEST = 4
"""Values from which noise can be estimated."""
MOST_KNOTS = 100


@dataclass(frozen=True)
class Change:
    first: int
    last: int
    """Positions of the first and last commit that took part: the same one for a step."""
    before: float
    after: float

    @property
    def size(self) -> float:
        return (self.after - self.before) / abs(self.before) if self.before else math.inf


def in_levels(values: Sequence[float], least: float, exact: bool = False) -> list[Change]:
    """Changes of at least the share `least`, in values that each have noise of their own.

    One or two stray values are taken for a busy machine, unless the values are `exact`, as a seeded loss is.
    """
    raw = np.asarray(values, np.float64)
    if len(raw) < (2 if exact else FEWEST):
        return []
    positive, scale = raw.min() > 0, np.abs(raw).max() or 1.0
    signal = np.log(raw) if positive else raw / scale
    steps, floor = np.diff(signal), least * LEAST_NOISE
    # Exact values repeat from commit to commit, so every move counts. Those that never do are noisy after all.
    repeats = exact and (len(steps) < FEWEST or np.mean(np.abs(steps) <= floor) >= 0.25)
    noise = floor if repeats else max(_spread(steps) / math.sqrt(2), floor)
    if not exact:
        smooth = ndimage.median_filter(signal, 5, mode="mirror")
        signal = np.where(np.abs(signal - smooth) > max(SPIKE * noise, least), smooth, signal)
    edges = _edges(signal / noise, 1 if exact else 2, _penalty(len(signal)))
    changes = []
    for group in _groups(signal / noise, edges) if not exact else zip(edges, edges[1:], edges[2:], strict=False):
        first, last, *levels = _shape(signal / noise, group)
        before, after = (math.exp(level * noise) if positive else level * noise * scale for level in levels)
        changes.append(Change(first, last, before, after))
    return [change for change in changes if abs(change.size) >= least]


def in_ratios(ratios: Sequence[float], least: float) -> list[Change]:
    """Changes in the running product of each commit's ratio to the one before.

    Errors add up in that product, which wanders even when nothing changes. So the ratios themselves are segmented,
    and a change is a stretch whose mean is not 1.
    """
    signal = np.log(ratios)
    if len(signal) < FEWEST:
        return []
    floor = least * LEAST_NOISE
    noise = max(_spread(np.diff(signal)) / math.sqrt(2), floor)
    chain, changes = np.cumprod([1.0, *ratios]), []
    # A stretch has two edges, which share one penalty.
    for start, end in itertools.pairwise(_edges(signal / noise, 1, _penalty(len(signal)) / 2)):
        mean = signal[start:end].mean()
        # Under the floor, it could be a bias of the pairing, which enough commits would add up to anything.
        if abs(mean) > floor and (end - start) * (mean / noise) ** 2 > _penalty(len(signal)):
            changes.append(Change(start, end - 1, float(chain[start]), float(chain[end])))
    return [change for change in changes if abs(change.size) >= least]


def _spread(values: Signal) -> float:
    """A standard deviation that a few wild values do not move."""
    distances = np.abs(values - np.median(values))
    rough = 1.4826 * np.median(distances)
    return float(max(rough, np.sqrt(np.mean(distances[distances <= 5 * rough] ** 2))))


def _penalty(length: int) -> float:
    return PENALTY * math.log(length) * (1 + FEW / length)


def _edges(signal: Signal, shortest: int, penalty: float) -> list[int]:
    """The bounds of stretches of constant mean, in a signal whose noise is 1."""
    search = ruptures.KernelCPD("linear", min_size=shortest).fit(signal - signal.mean())
    return [0, *map(int, search.predict(pen=penalty))]


def _groups(signal: Signal, edges: list[int]) -> list[list[int]]:
    """A creep comes out as a staircase. Join the steps that one ramp explains as well, each with its outer bounds."""
    groups: list[list[int]] = []
    for before, edge, after in zip(edges, edges[1:], edges[2:], strict=False):
        groups.append([before, edge, after])
        while len(groups) > 1 and _is_ramp(signal, joined := [*groups[-2], *groups[-1][2:]]):
            groups[-2:] = [joined]
    return groups


def _is_ramp(signal: Signal, edges: Sequence[int]) -> bool:
    rises = np.diff([signal[start:end].mean() for start, end in itertools.pairwise(edges)])
    allowed = _stairs_error(signal, edges) + RAMP_PENALTY * len(rises)
    return bool(abs(np.sign(rises).sum()) == len(rises) and _ramp(signal[edges[0] : edges[-1]])[0] <= allowed)


def _shape(signal: Signal, edges: Sequence[int]) -> tuple[int, int, float, float]:
    """A change's first and last position, and the levels before and after it."""
    start, edge, end = edges[0], edges[1], edges[-1]
    error, first, last, before, after = _ramp(signal[start:end])
    if len(edges) == 3 and error + RAMP_PENALTY > _stairs_error(signal, edges):
        return edge, edge, float(signal[start:edge].mean()), float(signal[edge:end].mean())
    return start + first, start + last, before, after


def _stairs_error(signal: Signal, edges: Sequence[int]) -> float:
    return float(sum(signal[start:end].var() * (end - start) for start, end in itertools.pairwise(edges)))


def _ramp(signal: Signal) -> tuple[float, int, int, float, float]:
    """The best fit of flat, sloped, flat: its squared error, its first and last moved position, and its two levels."""
    knots = np.unique(np.linspace(0, len(signal) - 1, MOST_KNOTS).round())
    feet, tops = (knots[index] for index in np.triu_indices(len(knots), 1))
    shapes = np.clip((np.arange(len(signal)) - feet[:, None]) / (tops - feet)[:, None], 0, 1)
    centred, values = shapes - shapes.mean(1, keepdims=True), signal - signal.mean()
    rises = centred @ values / (centred**2).sum(1)
    errors = ((values - rises[:, None] * centred) ** 2).sum(1)
    best = errors.argmin()
    before = float(signal.mean() - rises[best] * shapes[best].mean())
    return float(errors[best]), int(feet[best]) + 1, int(tops[best]), before, before + float(rises[best])
