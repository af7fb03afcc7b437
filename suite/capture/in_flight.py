"""Reading a tensor that a collective on another stream may still be writing, as after an update that overlaps."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from typing import Any

import paddle

from suite.devices.virtual import streams
from suite.patches import Patches
from suite.trace import nests

PAUSE = 1e-4
_tasks: list[tuple[Any, list[range]]] = []
"""Those not yet known to be over, each with the memory that it was given."""


def follow() -> None:
    patches = Patches("reading tensors in flight")
    for kind in paddle.base.core.ProcessGroup.__subclasses__():
        for name in filter(streams.COLLECTIVE.match, dir(kind)):
            if not name.startswith("send") and not name.endswith("on_calc_stream"):
                patches.around(kind, name)(_begin)


def _begin(method: Any, /, *arguments: Any, **options: Any) -> Any:
    task = method(*arguments, **options)
    if not task.is_sync():
        with streams.watching():
            _tasks[:] = [each for each in _tasks if not each[0].is_completed()]
        given = nests.leaves([arguments, options])
        _tasks.append((task, [memory(each) for each in given if isinstance(each, paddle.Tensor)]))
    return task


def memory(tensor: paddle.Tensor) -> range:
    if not (tensor.is_dense() and tensor._is_initialized()):
        return range(0)
    return range(tensor.data_ptr(), tensor.data_ptr() + tensor._numel() * tensor.element_size())


def landed(tensor: paddle.Tensor) -> contextlib.AbstractContextManager[None]:
    return _awaiting(tensor) if _tasks else streams.watching()


@contextlib.contextmanager
def _awaiting(tensor: paddle.Tensor) -> Iterator[None]:
    """Only this tensor's tasks are awaited, and by asking: `wait` would hold up the program's stream for good."""
    with streams.watching():
        own = memory(tensor)
        for task, spans in list(_tasks):
            if any(max(own.start, each.start) < min(own.stop, each.stop) for each in spans):
                while not task.is_completed():
                    time.sleep(PAUSE)
        yield
