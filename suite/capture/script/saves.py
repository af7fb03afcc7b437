"""What a script saves between two updates, as digests and plain numbers."""

from __future__ import annotations

import contextlib
import json
import numbers
import os
import pickle
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import paddle

from suite.capture import groups, layers
from suite.capture.script.observations import holders, measures_the_machine
from suite.capture.taps import Hooks
from suite.patches import Function, Patches
from suite.schema.messages import Save
from suite.trace.arrays import Array
from suite.trace.digests import quick

MOST_JSON_BYTES = 2**20
_RANDOM_STATE = re.compile("rng|random|generator|seed", re.IGNORECASE)


def _entries(saved: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Numbers in a list below the top are a history, which a script may well begin again."""
    if isinstance(saved, Mapping | tuple | list):
        for name, value in saved.items() if isinstance(saved, Mapping) else enumerate(saved):
            if isinstance(saved, Mapping) or not key or next(holders(value), None) is not None:
                yield from _entries(value, f"{key}.{name}" if key else str(name))
    else:
        yield key, saved


def _values(leaf: Any) -> Array | None:
    if isinstance(leaf, paddle.Tensor) and leaf.is_dist() and leaf._is_initialized():
        leaf = groups.local(leaf)[0]
    if isinstance(leaf, paddle.base.core.DenseTensor if hasattr(paddle.base.core, "DenseTensor") else ()):
        return np.array(leaf)
    held = next(holders(leaf), None)
    return layers.array(held) if isinstance(held, paddle.Tensor) else held


class Saves(Hooks):
    def __init__(self, shapes: Callable[[], set[tuple[int, ...]]]) -> None:
        """`shapes` are the weights'. They tell a checkpoint from whatever else a script pickles."""
        super().__init__()
        self._shapes, self._saving = shapes, False
        self._saved, self._opened = Save(), set[str]()

    @property
    def listening(self) -> bool:
        """A static script saves too."""
        return self.in_own_thread and not self._saving

    def install(self, patches: Patches) -> None:
        def tap(owner: Any, name: str, read: Callable[..., tuple[Any, Any]], is_checkpoint: bool = False) -> None:
            @patches.around(owner, name)
            def _(save: Function, /, *arguments: Any, **options: Any) -> Any:
                if not self.listening:
                    return save(*arguments, **options)
                self._saving = True
                try:
                    self._add(*read(*arguments, **options), is_checkpoint)
                    return save(*arguments, **options)
                finally:
                    self._saving = False

        tap(paddle, "save", lambda obj, path, *_, **__: (obj, path), is_checkpoint=True)
        if hasattr(paddle.distributed, "save_state_dict"):
            tap(paddle.distributed, "save_state_dict", lambda state_dict, path, *_, **__: (state_dict, path), True)
        tap(pickle, "dump", lambda obj, file, *_, **__: (obj, getattr(file, "name", "")))
        for name in "savez", "savez_compressed":
            tap(np, name, lambda file, *given, **named: (dict(enumerate(given)) | named, file))
        sys.addaudithook(self._audit)

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        """A counter is often kept in a JSON file beside the weights. A log, which is appended to, is no such file."""
        writes = event == "open" and arguments[2] & os.O_TRUNC
        if (writes or event == "os.rename") and self.listening and isinstance(path := arguments[not writes], str):
            self._opened.add(path)

    def _add(self, content: Any, path: Any, is_checkpoint: bool) -> None:
        where = "/".join(Path(path).parts[-2:]) if isinstance(path, str | Path) else ""
        file = re.sub(r"\d+", "#", where)
        entries = {key: leaf for key, leaf in _entries(content) if not _RANDOM_STATE.search(key)}
        arrays = {key: found for key, leaf in entries.items() if (found := _values(leaf)) is not None}
        if is_checkpoint := is_checkpoint or not self._shapes().isdisjoint(each.shape for each in arrays.values()):
            self._saved.tensors.update({(file, key): quick(each) for key, each in arrays.items()})
            self._saved.names[file] = tuple(map(int, re.findall(r"\d+", where)))
        for key, leaf in entries.items():
            is_number = isinstance(leaf, numbers.Real if is_checkpoint else int) and not isinstance(leaf, bool)
            if is_number and not measures_the_machine(key):
                self._saved.numbers[file, key] = int(leaf) if isinstance(leaf, numbers.Integral) else float(leaf)

    def take(self) -> Save:
        for path in map(Path, sorted(self._opened)):
            with contextlib.suppress(OSError, ValueError, RecursionError):
                if path.is_file() and path.stat().st_size <= MOST_JSON_BYTES:
                    self._add(json.loads(path.read_bytes()), path, is_checkpoint=False)
        saved, self._saved, self._opened = self._saved, Save(), set()
        return saved
