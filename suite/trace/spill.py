"""Large arrays wait in temporary files, so that a process needs memory only for those that it is working on.

They stay ordinary arrays, mapped from those files. Whatever reads them one after another calls `let_go` after each,
which is always safe: the kernel reads back what is used again.
"""

from __future__ import annotations

import errno
import mmap
import os
import shutil
import tempfile
import threading
import weakref
from typing import Any

import numpy as np
from numpy.typing import NDArray

SMALLEST = 64 * 2**10
"""Bytes. A smaller array always stays in memory."""
ALLOWANCE = 32 * 2**20
"""Bytes of larger ones that may stay too, so that a small model never touches the disk."""
FILE = 64 * 2**20
SPARED = 2**30
"""Bytes of the disk that are left to others. Past that, arrays stay in memory."""


class _File(mmap.mmap):
    """Has no name, and so is gone once its last array is, however the process ends."""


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
        self._open: tuple[_File, Any] | None = None

    def kept(self, array: NDArray[Any]) -> NDArray[Any]:
        with self._lock:
            if id(array) in self._resident:
                return array
            if array.nbytes + sum(each.nbytes for each in self._resident.values()) <= ALLOWANCE:
                self._resident[id(array)] = array
                return array
            try:
                mapped, file = self._with_room(array.nbytes)
                start = file.seek(-file.tell() % mmap.PAGESIZE, os.SEEK_CUR)
                # Through the file, since a full disk would end a write through the mapping with SIGBUS.
                file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
                file.flush()
            except OSError:  # memory may still do
                self._open = None
                return array
            self.let_go()
            return np.ndarray(array.shape, array.dtype, mapped, start)

    def let_go(self) -> None:
        if self._files:
            with self._lock:
                for file in self._files:
                    file.madvise(mmap.MADV_DONTNEED)

    def _with_room(self, size: int) -> tuple[_File, Any]:
        if self._open and self._open[1].tell() + mmap.PAGESIZE + size > len(self._open[0]):
            self._open[1].close()
            self._open = None
        if self._open is None:
            # Each mapping holds a file descriptor, so files grow as they become many.
            length = max(size, FILE << len(self._files) // 32)
            if shutil.disk_usage(tempfile.gettempdir()).free < length + SPARED:
                raise OSError(errno.ENOSPC, "the disk is nearly full")
            file = tempfile.TemporaryFile()  # noqa: SIM115 - open until it is full
            file.truncate(length)
            self._open = _File(file.fileno(), length), file
            self._files.add(self._open[0])
        return self._open


_spill = _Spill()
os.register_at_fork(after_in_child=_spill.__init__)  # type: ignore[misc]  # or two processes would fill one file


def _costs_nothing(array: Any) -> bool:
    while isinstance(array, np.ndarray):
        array = array.base
    return isinstance(array, _File | Lent)


def kept(array: NDArray[Any]) -> NDArray[Any]:
    """The same values, for holding on to."""
    return array if array.nbytes < SMALLEST or _costs_nothing(array) else _spill.kept(array)


def let_go() -> None:
    """Give back the memory that reading spilled arrays has taken."""
    _spill.let_go()
