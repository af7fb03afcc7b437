"""Large arrays wait in temporary files, so that a process needs memory only for those that it is working on.

They stay ordinary arrays, mapped from those files. Whatever reads them one after another calls `let_go` after each,
which is always safe: the kernel reads back what is used again.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import mmap
import os
import shutil
import tempfile
import threading
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

SMALLEST = 64 * 2**10
"""Bytes. A smaller array always stays in memory."""
ALLOWANCE = 32 * 2**20
"""Bytes of larger ones that may stay too, so that a small model never touches the disk."""
LARGE = 2**20
"""Bytes. From here on, it costs less to ask whether a tensor is needed than to copy or send it."""
FILE = 64 * 2**20
SPARED = 2**30
"""Bytes of the disk that are left to others. Past that, arrays stay in memory."""
T = TypeVar("T")


class _File(mmap.mmap):
    """Has no name, and so is gone once its last array is, however the process ends."""

    writer: Any


class Lent:
    """Memory that something else owns. An array over it costs nothing, and so is never spilled."""

    def __init__(self, owner: object, address: int, shape: tuple[int, ...], dtype: str) -> None:
        self._owner = owner
        self.__array_interface__ = {"version": 3, "data": (address, True), "shape": shape, "typestr": f"={dtype}"}


class _Spill:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._resident: weakref.WeakValueDictionary[int, NDArray[Any]] = weakref.WeakValueDictionary()
        self._files: weakref.WeakSet[_File] = weakref.WeakSet()
        self._open: tuple[_File, int] | None = None
        """The file that is being filled, and how far it is."""
        self._freed: deque[tuple[int, _File, int]] = deque()
        self._spare: dict[int, list[tuple[_File, int]]] = {}
        """By size, the places of arrays that are gone. Writing over one is several times faster than taking more."""

    def has_room(self, array: NDArray[Any]) -> bool:
        with self._lock:
            return array.nbytes + sum(each.nbytes for each in self._resident.values()) <= ALLOWANCE

    def kept(self, array: NDArray[Any]) -> NDArray[Any]:
        with self._lock:
            if id(array) in self._resident:
                return array
            if self.has_room(array):
                self._resident[id(array)] = array
                return array
            size = array.nbytes + -array.nbytes % mmap.PAGESIZE
            try:
                file, start = self._place(size)
                # Through the file, since a full disk would end a write through the mapping with SIGBUS.
                file.writer.seek(start)
                file.writer.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
                file.writer.flush()
            except OSError:  # memory may still do
                self._open = None
                return array
            self.let_go()
            spilled: NDArray[Any] = np.ndarray(array.shape, array.dtype, file, start)
            weakref.finalize(spilled, self._freed.append, (size, file, start))
            return spilled

    def let_go(self) -> None:
        if self._files:
            with self._lock:
                for file in self._files:
                    file.madvise(mmap.MADV_DONTNEED)

    def _place(self, size: int) -> tuple[_File, int]:
        while self._freed:
            length, file, start = self._freed.popleft()
            self._spare.setdefault(length, []).append((file, start))
        if self._spare.get(size):
            return self._spare[size].pop()
        self._give_back(size)
        if self._open is None or self._open[1] + size > len(self._open[0]):
            self._open = self._new_file(size), 0
        file, start = self._open
        self._open = file, start + size
        return file, start

    def _give_back(self, wanted: int) -> None:
        """As much as is newly taken, so that the files never hold more than was once needed together."""
        for size, places in self._spare.items():
            while places and wanted > 0:
                (file, start), wanted = places.pop(), wanted - size
                with contextlib.suppress(OSError):  # not every file system has holes
                    file.madvise(mmap.MADV_REMOVE, start, size)

    def _new_file(self, size: int) -> _File:
        length = max(size, FILE << len(self._files) // 32)  # each holds descriptors, so they grow as they become many
        if shutil.disk_usage(tempfile.gettempdir()).free < length + SPARED:
            raise OSError(errno.ENOSPC, "the disk is nearly full")
        writer = tempfile.TemporaryFile()  # noqa: SIM115 - open for as long as the mapping is
        writer.truncate(length)
        file = _File(writer.fileno(), length)
        file.writer = writer
        weakref.finalize(file, writer.close)
        self._files.add(file)
        return file


_spill = _Spill()
os.register_at_fork(after_in_child=_spill.__init__)  # type: ignore[misc]  # or two processes would fill one file


def _memory(array: Any) -> object:
    while isinstance(array, np.ndarray):
        array = array.base
    return array


def kept(array: NDArray[Any]) -> NDArray[Any]:
    """The same values, for holding on to."""
    stays = array.nbytes < SMALLEST or type(array) is not np.ndarray or isinstance(_memory(array), _File | Lent)
    return array if stays else _spill.kept(array)


def is_large(array: NDArray[Any]) -> bool:
    """A sketch is not."""
    return type(array) is np.ndarray and array.nbytes >= LARGE


def sealed(array: NDArray[Any]) -> NDArray[Any]:
    """Kept, and never to change, so that what is worked out from it can be `remembered`."""
    array = kept(array)
    if is_large(array):
        array.flags.writeable = False
    return array


def copied(array: NDArray[Any]) -> NDArray[Any]:
    """For holding on to, though its memory may be lent."""
    if not isinstance(_memory(array), Lent):
        return kept(array)
    held = array if array.nbytes < SMALLEST or _spill.has_room(array) else _spill.kept(array)
    return kept(np.array(array)) if held is array else held


def remembered(function: Callable[[NDArray[Any]], T]) -> Callable[[NDArray[Any]], T]:
    """For as long as a large array lives, if it cannot be written to."""
    results: dict[int, T] = {}

    @functools.wraps(function)
    def once(array: NDArray[Any]) -> T:
        if not is_large(array) or array.flags.writeable:
            return function(array)
        if id(array) not in results:
            results[id(array)] = function(array)
            weakref.finalize(array, results.pop, id(array), None)
        return results[id(array)]

    return once


def let_go() -> None:
    """Give back the memory that reading spilled arrays has taken."""
    _spill.let_go()
