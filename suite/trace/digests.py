"""Digests of tensors, the same under every interpreter that has NumPy."""

from __future__ import annotations

import functools
import hashlib

import numpy as np

from suite.trace import spill
from suite.trace.arrays import Array

FOLDED_FROM = 256 * 2**10
"""Bytes. Baselines depend on it, and on `_ROW` and the keys."""
_ROW = 1024
"""Words of 8 bytes."""
_ROWS_AT_ONCE = 32


def digest(*arrays: Array) -> str:
    """SHA-256 of every byte."""
    hashed = hashlib.sha256()
    for array in arrays:
        hashed.update(f"{_name(array.dtype)}{array.shape}".encode())
        hashed.update(_bytes(array).data)
    spill.let_go()
    return hashed.hexdigest()[:24]


def is_folded(array: Array) -> bool:
    return array.nbytes >= FOLDED_FROM


@spill.remembered
def quick(array: Array) -> str:
    """Several times faster for a large array: each 8 KiB is folded into two sums under random keys, and those hashed.

    A change within one word always moves the first sum, since its keys are odd. Changes to the high bits of several
    can cancel there, so the second is of the words' high halves. The likeliest change to escape both flips nothing but
    signs, all within one row, and escapes about once in four billion. It is no defence against a forger.
    """
    if not is_folded(array):
        return digest(array)
    content, (first, second) = _bytes(array), _keys()
    whole = content.size - content.size % (8 * _ROW)
    rows = content[:whole].view(np.uint64).reshape(-1, _ROW)
    sums = np.empty((2, len(rows)), np.uint64)
    for start in range(0, len(rows), _ROWS_AT_ONCE):  # which stay in the cache for the second sum
        some = slice(start, start + _ROWS_AT_ONCE)
        sums[0, some], sums[1, some] = rows[some] @ first, (rows[some] >> np.uint64(32)) @ second
    return digest(np.array(f"{_name(array.dtype)}{array.shape}", "S"), sums, content[whole:])


def _bytes(array: Array) -> Array:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


@functools.cache
def _name(dtype: np.dtype[np.generic]) -> str:
    return str(dtype)  # which takes NumPy longer than a small tensor's hash


@functools.cache
def _keys() -> Array:
    stream = hashlib.shake_128(b"folding keys").digest(2 * 8 * _ROW)
    return (np.frombuffer(stream, np.uint64) | np.uint64(1)).reshape(2, _ROW)
