"""Digests of what a script holds as an update begins. A resumed script must match the unbroken one's."""

from __future__ import annotations

import math

import numpy as np

from suite.schema.messages import Marks
from suite.trace import placements
from suite.trace.arrays import Array
from suite.trace.digests import quick
from suite.trace.steps import Local

_MIXER = np.uint64(0x9E3779B97F4A7C15)


def checksum(part: Array, cuts: placements.Placements) -> int:
    """Those of a tensor's parts add up to the whole's, modulo 2**64, however it is cut."""
    shape = placements.shape_of_whole(part.shape, cuts)
    places = placements.part_of(np.arange(1, math.prod(shape) + 1, dtype=np.uint64).reshape(shape), cuts)
    weights = places.reshape(-1) * _MIXER
    bits = np.ascontiguousarray(part).reshape(-1).view(f"u{part.itemsize}").astype(np.uint64)
    return int((bits * ((weights ^ (weights >> np.uint64(32))) | np.uint64(1))).sum())


def of(held: Local, any_layout: bool) -> Marks:
    """For `any_layout`, each is the part that the rank holds, and that part's checksum."""
    if not any_layout:
        return {(key.label, key.name): quick(array) for key, array in held.arrays.items()}
    cuts = {key: held.placements.get(key, ()) for key in held.arrays}
    return {(key.label, key.name): f"{cuts[key]} {checksum(array, cuts[key])}" for key, array in held.arrays.items()}
